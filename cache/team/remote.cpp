#include "cache/team/remote.hpp"

#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <fstream>
#include <memory>

#include "base/error.hpp"
#include "cache/encoding.hpp"

namespace opkiln::cache {
namespace {

using Variables = decltype(Access::environment);

// The value of the first of `names` that is set.
std::string first_of(const Variables& variables, std::initializer_list<std::string_view> names,
                     const std::string& otherwise = {}) {
  for (const std::string_view name : names) {
    if (const auto found = variables.find(name);
        found != variables.end() && !found->second.empty()) {
      return found->second;
    }
  }
  return otherwise;
}

std::string trimmed(std::string_view text, std::string_view unwanted = " \t\r\n") {
  text.remove_prefix(std::min(text.find_first_not_of(unwanted), text.size()));
  return std::string(text.substr(0, text.find_last_not_of(unwanted) + 1));
}

// Splits the credentials off an HTTP(S) URL. No message repeats the URL, which may hold them.
void set_url(Remote& remote, const std::string& text, const char* setting) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> url(curl_url(), curl_url_cleanup);
  const auto part = [&](CURLUPart which, unsigned flags = 0) {
    char* value = nullptr;
    curl_url_get(url.get(), which, &value, flags);
    const std::unique_ptr<char, void (*)(void*)> owner(value, curl_free);
    return std::string(value == nullptr ? "" : value);
  };
  if (curl_url_set(url.get(), CURLUPART_URL, text.c_str(), 0) != CURLUE_OK ||
      (part(CURLUPART_SCHEME) != "http" && part(CURLUPART_SCHEME) != "https") ||
      text.find_first_of("?#") != std::string::npos) {
    fail(
        "{} must be a URL like https://host/path, with no query. In a user name or password, "
        "percent-encode characters such as @, / and #.",
        setting);
  }
  remote.user = part(CURLUPART_USER, CURLU_URLDECODE);
  remote.password = part(CURLUPART_PASSWORD, CURLU_URLDECODE);
  curl_url_set(url.get(), CURLUPART_USER, nullptr, 0);
  curl_url_set(url.get(), CURLUPART_PASSWORD, nullptr, 0);
  remote.root = trimmed(part(CURLUPART_URL), "/");
}

// Adds the settings of one section of an AWS credentials or config file.
void read_aws_section(const std::string& path, const std::string& section, Variables& settings) {
  std::ifstream file(path);
  bool is_inside = false;
  for (std::string line; std::getline(file, line);) {
    const std::size_t equals = line.find('=');
    if (line.starts_with('[')) {
      is_inside = trimmed(line.substr(1, line.find(']') - 1)) == section;
    } else if (is_inside && equals != std::string::npos) {
      settings.emplace(trimmed(line.substr(0, equals)), trimmed(line.substr(equals + 1)));
    }
  }
}

Variables aws_profile(const Variables& environment) {
  const std::string name = first_of(environment, {"AWS_PROFILE"}, "default");
  const std::string folder = first_of(environment, {"HOME"}) + "/.aws/";
  Variables profile;
  read_aws_section(first_of(environment, {"AWS_SHARED_CREDENTIALS_FILE"}, folder + "credentials"),
                   name, profile);
  read_aws_section(first_of(environment, {"AWS_CONFIG_FILE"}, folder + "config"),
                   name == "default" ? name : "profile " + name, profile);
  return profile;
}

// libcurl before 8.9 signs paths unencoded, so they may hold nothing that needs encoding.
bool is_plain_path(std::string_view path) {
  return std::ranges::all_of(path, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("/._-").find(letter) != std::string::npos;
  });
}

Remote s3_remote(const std::string& path, const Variables& environment) {
  const Variables profile = aws_profile(environment);
  Remote remote{Remote::Kind::s3};
  remote.region = first_of(environment, {"AWS_REGION", "AWS_DEFAULT_REGION"},
                           first_of(profile, {"region"}, "us-east-1"));
  if (path.empty() || !is_plain_path(path) || !is_plain_path(remote.region)) {
    fail(
        "OPKILN_REMOTE must be like s3://bucket/prefix, and it and AWS_REGION may hold only "
        "letters, digits and / . _ -");
  }
  const std::string bucket = path.substr(0, path.find('/'));
  const std::string endpoint = first_of(environment, {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"},
                                        first_of(profile, {"endpoint_url"}));
  const std::string host = fmt::format("s3.{}.amazonaws.com{}", remote.region,
                                       remote.region.starts_with("cn-") ? ".cn" : "");
  if (!endpoint.empty()) {
    set_url(remote, endpoint, "AWS_ENDPOINT_URL");
    remote.root += "/" + path;
  } else if (bucket.find('.') != std::string::npos) {  // AWS's certificate covers one label only.
    remote.root = fmt::format("https://{}/{}", host, path);
  } else {
    remote.root = fmt::format("https://{}.{}{}", bucket, host, path.substr(bucket.size()));
  }

  remote.user = first_of(environment, {"AWS_ACCESS_KEY_ID"});
  remote.password = first_of(environment, {"AWS_SECRET_ACCESS_KEY"});
  remote.token = first_of(environment, {"AWS_SESSION_TOKEN"});
  if (remote.user.empty()) {
    remote.user = first_of(profile, {"aws_access_key_id"});
    remote.password = first_of(profile, {"aws_secret_access_key"});
    remote.token = first_of(profile, {"aws_session_token"});
  }
  remote.ca_file = first_of(environment, {"AWS_CA_BUNDLE"}, first_of(profile, {"ca_bundle"}));
  return remote;
}

// The wheel's libcurl knows only where the distribution that built it keeps its certificates.
std::string system_ca_file() {
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (access(path, R_OK) == 0) {
      return path;
    }
  }
  return {};
}

void set_network(Remote& remote, const Access& access) {
  const Variables& environment = access.environment;
  if (!access.remote_ca.empty()) {
    remote.ca_file = access.remote_ca;
  } else if (remote.ca_file.empty()) {
    remote.ca_file = first_of(environment, {"CURL_CA_BUNDLE", "SSL_CERT_FILE"}, system_ca_file());
    remote.ca_folder = first_of(environment, {"SSL_CERT_DIR"});
  }
  remote.proxy = remote.root.starts_with("https:")
                     ? first_of(environment, {"https_proxy", "HTTPS_PROXY"})
                     : first_of(environment, {"http_proxy", "HTTP_PROXY"});
  if (remote.proxy.empty()) {
    remote.proxy = first_of(environment, {"all_proxy", "ALL_PROXY"});
  }
  remote.no_proxy = first_of(environment, {"no_proxy", "NO_PROXY"});

  // Secrets read from files often end in a newline. One inside would start another header.
  for (std::string* secret : {&remote.user, &remote.password, &remote.token}) {
    *secret = trimmed(*secret, "\r\n");
    if (secret->find_first_of("\r\n") != std::string::npos) {
      fail(
          "a credential for OPKILN_REMOTE holds a line break. Check OPKILN_REMOTE_TOKEN or AWS_*.");
    }
  }
}

}  // namespace

Remote Remote::of(const Access& access) {
  const std::string& url = access.remote;
  Remote remote;
  if (url.starts_with("file:///")) {
    remote.root = "/" + trimmed(url.substr(std::size("file://")), "/");
    return remote;
  }
  if (url.starts_with("s3://")) {
    remote = s3_remote(trimmed(url.substr(std::size("s3:/")), "/"), access.environment);
  } else if (url.starts_with("http://") || url.starts_with("https://")) {
    remote.kind = Kind::http;
    remote.token = access.remote_token;
    set_url(remote, url, "OPKILN_REMOTE");
  } else {
    fail("OPKILN_REMOTE must start with s3://, https://, http:// or file:/// (an absolute path)");
  }
  set_network(remote, access);
  return remote;
}

Digest Remote::identity() const {
  Encoder encoder;
  for (const std::string* part :
       {&root, &user, &password, &token, &region, &ca_file, &ca_folder, &proxy, &no_proxy}) {
    encoder.string(*part);
  }
  return Digest::of(encoder.take());
}

}  // namespace opkiln::cache
