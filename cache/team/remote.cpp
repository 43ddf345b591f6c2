#include "cache/team/remote.hpp"

#include <arpa/inet.h>
#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <memory>

#include "base/error.hpp"
#include "cache/team/aws_settings.hpp"

namespace opkiln::cache {
namespace {

// The value of the first of `names` that is set.
std::string first_of(const Environment& variables, std::initializer_list<std::string_view> names,
                     const std::string& otherwise = {}) {
  for (const std::string_view name : names) {
    if (const auto value = variable(variables, name)) {
      return *value;
    }
  }
  return otherwise;
}

std::string part_of(CURLU* url, CURLUPart which, unsigned flags = 0) {
  char* value = nullptr;
  curl_url_get(url, which, &value, flags);
  const std::unique_ptr<char, void (*)(void*)> owner(value, curl_free);
  return value == nullptr ? "" : value;
}

// Splits the credentials off an HTTP(S) URL. No message repeats the URL, which may hold them.
void set_url(Remote& remote, const std::string& text, const char* setting) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> url(curl_url(), curl_url_cleanup);
  const auto part = [&](CURLUPart which, unsigned flags = 0) {
    return part_of(url.get(), which, flags);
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

Remote s3_remote(const std::string& path, const Environment& environment) {
  Remote remote{Remote::Kind::s3};
  remote.region = first_of(environment, {"AWS_REGION", "AWS_DEFAULT_REGION"}, "us-east-1");
  if (path.empty() || !is_plain_path(path) || !is_plain_path(remote.region)) {
    fail(
        "OPKILN_REMOTE must be like s3://bucket/prefix, and it and AWS_REGION may hold only "
        "letters, digits and / . _ -");
  }
  const std::string bucket = path.substr(0, path.find('/'));
  remote.prefix = path.substr(bucket.size());
  const std::string endpoint = first_of(environment, {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"});
  const std::string host = fmt::format("s3.{}.amazonaws.com{}", remote.region,
                                       remote.region.starts_with("cn-") ? ".cn" : "");
  if (!endpoint.empty()) {
    set_url(remote, endpoint, "AWS_ENDPOINT_URL");
    remote.root += "/" + path;
  } else if (contains(bucket, ".")) {  // AWS's certificate covers one label only.
    remote.root = fmt::format("https://{}/{}", host, path);
  } else {
    remote.root = fmt::format("https://{}.{}{}", bucket, host, remote.prefix);
  }
  const std::string profile = first_of(environment, {"AWS_DEFAULT_PROFILE", "AWS_PROFILE"});
  remote.queue = remote.root + (profile.empty() ? "" : " as " + profile);
  remote.user = first_of(environment, {"AWS_ACCESS_KEY_ID"});
  remote.password = first_of(environment, {"AWS_SECRET_ACCESS_KEY"});
  remote.token = first_of(environment, {"AWS_SESSION_TOKEN"});
  remote.who = remote.user.empty() ? "" : "AWS credentials from env";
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

void set_network(Remote& remote, const Access& access, const std::string& aws_ca_file) {
  const Environment& environment = access.environment;
  remote.ca_file = access.remote_ca.empty() ? aws_ca_file : access.remote_ca;
  remote.ca_folder.clear();
  if (remote.ca_file.empty()) {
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
    *secret = std::string(trimmed(*secret, "\r\n"));
    if (secret->find_first_of("\r\n") != std::string::npos) {
      fail(
          "a credential for OPKILN_REMOTE holds a line break. Check OPKILN_REMOTE_TOKEN or AWS_*.");
    }
  }
}

bool is_loopback(const std::string& address) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> url(curl_url(), curl_url_cleanup);
  curl_url_set(url.get(), CURLUPART_URL, address.c_str(),
               CURLU_GUESS_SCHEME | CURLU_NON_SUPPORT_SCHEME);
  const std::string host = part_of(url.get(), CURLUPART_HOST);
  in_addr number{};
  return host == "localhost" || host == "[::1]" ||
         (host.starts_with("127.") && inet_pton(AF_INET, host.c_str(), &number) == 1);
}

// Over http://, a token or a password must not leave this machine.
void keep_secrets_off_the_network(Remote& remote) {
  if (remote.root.starts_with("https:") ||
      (remote.token.empty() && remote.password.empty() && remote.user.empty())) {
    return;
  }
  if (!is_loopback(remote.root)) {
    fail(
        "{} would go to {} unencrypted. Use https://, with OPKILN_REMOTE_CA if the certificate is "
        "your own.",
        remote.token.empty() ? "the password in OPKILN_REMOTE" : "OPKILN_REMOTE_TOKEN",
        remote.root);
  }
  if (!is_loopback(remote.proxy)) {
    remote.proxy.clear();
  }
}

}  // namespace

bool is_plain_path(std::string_view path) {
  return std::ranges::all_of(path, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("/._-").find(letter) != std::string::npos;
  });
}

Remote Remote::of(const Access& access) {
  const std::string& url = access.remote;
  Remote remote;
  if (url.starts_with("file:///")) {
    remote.queue = remote.root = fmt::format("/{}", trimmed(url.substr(std::size("file://")), "/"));
    remote.who = fmt::format("user {}", geteuid());
  } else if (url.starts_with("s3://")) {
    remote =
        s3_remote(std::string(trimmed(url.substr(std::size("s3:/")), "/")), access.environment);
    set_network(remote, access, first_of(access.environment, {"AWS_CA_BUNDLE"}));
  } else if (url.starts_with("http://") || url.starts_with("https://")) {
    remote.kind = Kind::http;
    remote.token = access.remote_token;
    set_url(remote, url, "OPKILN_REMOTE");
    set_network(remote, access, "");
    keep_secrets_off_the_network(remote);
    remote.queue = remote.root;
    remote.who = !remote.token.empty() ? "a bearer token" : remote.user.empty() ? "" : "a password";
  } else {
    fail("OPKILN_REMOTE must start with s3://, https://, http:// or file:/// (an absolute path)");
  }
  return remote;
}

Remote Remote::signed_in(const Access& access) {
  Remote remote = of(access);
  if (const auto aws = remote.kind == Kind::s3 ? ask_botocore(access) : std::nullopt) {
    set_url(remote, aws->bucket_url, "the S3 endpoint");
    remote.root += remote.prefix;
    remote.region = aws->region;
    remote.user = aws->access_key;
    remote.password = aws->secret_key;
    remote.token = aws->session_token;
    remote.who = aws->method.empty() ? "" : "AWS credentials from " + aws->method;
    set_network(remote, access, aws->ca_file);
  }
  return remote;
}

Digest Remote::identity(const Access& access) {
  const Remote remote = of(access);
  return Digest::of(join(
      {remote.root, remote.user, remote.password, remote.token, remote.ca_file, remote.ca_folder,
       remote.proxy, remote.no_proxy, remote.kind == Kind::s3 ? aws_settings_key(access) : ""},
      "\n"));
}

}  // namespace opkiln::cache
