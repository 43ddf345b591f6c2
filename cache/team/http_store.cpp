// S3, or any server with GET and PUT.
#include <algorithm>
#include <cctype>
#include <set>

#include "base/bounded_cache.hpp"
#include "base/file.hpp"
#include "cache/team/http.hpp"
#include "cache/team/listing.hpp"

namespace opkiln::cache {
namespace {

constexpr std::chrono::milliseconds k_first_retry_pause{50};
constexpr std::chrono::seconds k_longest_retry_pause{2};
constexpr std::uint64_t k_least_gain = 16 << 10;  // For a failed attempt to count as progress.
constexpr std::size_t k_max_listing_size = 256 << 20;
constexpr std::size_t k_max_marker_size = 64;
constexpr const char* k_unsigned_denial =
    "it denied a request that was unsigned, since no AWS credentials were found (all but those of "
    "AWS_ACCESS_KEY_ID take botocore)";

// Only the code is shown: the rest of S3's message can repeat a token.
std::string s3_error_code(std::string_view body) {
  constexpr std::string_view tag = "<Code>";
  const std::size_t start = body.find(tag);
  if (start == std::string::npos) {
    return {};
  }
  const std::string_view code = body.substr(start + tag.size(), 40);
  return {code.begin(), std::ranges::find_if_not(
                            code, [](unsigned char letter) { return std::isalnum(letter) != 0; })};
}

// By the address that a bucket was first looked for at.
BoundedCache<std::string, std::string>& bucket_regions() {
  static auto* const regions = new BoundedCache<std::string, std::string>(64);
  return *regions;
}

class HttpStore : public ObjectStore {
 public:
  HttpStore(Remote remote, RetryPolicy retry_policy)
      : m_remote(std::move(remote)),
        m_first_root(m_remote.root),
        m_retry_policy(std::move(retry_policy)) {
    move_to_region(bucket_regions().find(m_first_root).value_or(""));
  }

  std::optional<StoredObject> get(const std::string& name, std::size_t limit, Spool into) override {
    HttpResponse response =
        send_with_retries({"GET", m_remote.prefix + "/" + name, nullptr, limit}, into);
    if (response.is_success()) {
      return std::move(response.object);
    }
    // To one who may not list the bucket, S3 denies access to whatever is absent. So does a CDN in
    // front of it.
    const std::string code = s3_error_code(response.complaint);
    if (response.status == 403 && (!is_s3() || code == "AccessDenied")) {
      const bool is_unsigned = is_s3() && m_remote.user.empty();
      note({is_unsigned ? k_unsigned_denial
                        : "it denies access to what was asked for, which may only mean that it "
                          "lacks it",
            !is_unsigned});
    } else if (response.status != 404 || code == "NoSuchBucket") {
      refuse("GET", response);
    }
    return std::nullopt;
  }

  void put(const std::string& name, const Spool& bytes) override { replace(name, bytes); }

  void replace(const std::string& name, const Spool& bytes) override {
    const HttpResponse response = send_with_retries({"PUT", m_remote.prefix + "/" + name, &bytes});
    if (!response.is_success()) {
      refuse("PUT", response);
    }
  }

  bool remove(const std::string& name) override {
    const HttpResponse response = send_with_retries({"DELETE", m_remote.prefix + "/" + name});
    return response.is_success() || response.status == 404;
  }

  // nginx and many S3 look-alikes ignore If-None-Match on a PUT, so this is Lamport's splitter,
  // which needs only that a read sees the last write. Suppose that two writers both read their own
  // token back. Then one did so before the other wrote its token, and had by then marked the name
  // taken; so the other would have seen the mark and stopped.
  bool claim(const std::string& name, const std::string& bytes) override {
    const std::string token = unique_token();
    replace(name + ".claim", token);
    if (is_taken(name)) {
      return false;
    }
    replace(name + ".taken", std::string("1"));
    const auto last_token = get(name + ".claim", k_max_marker_size, {});
    if (!last_token) {
      fail<RemoteFault>("it does not serve what was just uploaded (may this user read?)");
    }
    if (last_token->bytes.text() != token) {
      return false;
    }
    replace(name, bytes);
    return true;
  }

  bool is_contested(const std::string& name) override {
    return get(name + ".claim", k_max_marker_size, {}).has_value();
  }

  bool is_taken(const std::string& name) override {
    return get(name + ".taken", k_max_marker_size, {}).has_value();
  }

  void release(const std::string& name) override {
    if (remove(name + ".claim") && remove(name + ".taken")) {
      remove(name);
    }
  }

  std::optional<Words> list(const std::string& folder) override {
    Words names;
    std::set<std::string> tokens;
    for (std::string token; tokens.insert(token).second;) {
      const HttpResponse response =
          send_with_retries({"GET", is_s3() ? s3_listing(folder, token) : "/" + folder + "/",
                             nullptr, k_max_listing_size});
      if (!response.is_success()) {
        if (!token.empty() || response.is_passing) {
          refuse("GET", response);
        }
        return std::nullopt;
      }
      const std::string text = response.object.bytes.text();
      const ListingPage page =
          is_s3() ? parse_s3_listing(text) : ListingPage{parse_folder_index(text)};
      append(names, page.names);
      if (page.next.empty()) {
        return names;
      }
      token = page.next;
    }
    fail<RemoteFault>("it answered with the same page of a listing twice");
  }

  bool needs_index() const override { return true; }

 private:
  bool is_s3() const { return m_remote.kind == Remote::Kind::s3; }

  // Older libcurls sign a query as it stands, so it is sorted and encoded as S3 would.
  std::string s3_listing(const std::string& folder, const std::string& token) const {
    return fmt::format("/?{}list-type=2&prefix={}",
                       token.empty() ? "" : "continuation-token=" + percent_encoded(token) + "&",
                       percent_encoded((m_remote.prefix + "/" + folder + "/").substr(1)));
  }

  bool move_to_region(const std::string& region) {
    if (!is_s3() || region.empty() || region == m_remote.region || !is_plain_path(region) ||
        contains(region, "/") || contains(region, ".")) {
      return false;
    }
    replace_all(m_remote.root, "." + m_remote.region + ".amazonaws.", "." + region + ".amazonaws.");
    replace_all(m_remote.root, "s3.amazonaws.com", "s3." + region + ".amazonaws.com");
    m_remote.region = region;
    return true;
  }

  // The request's URL is what follows the bucket's, or else the store's. Throws RemoteFault unless
  // the server answers.
  HttpResponse send_with_retries(HttpRequest request, const Spool& into = {}) {
    const std::string path = request.url;
    HttpResponse response{.object = {into}};
    std::uint64_t most_received = 0;
    Clock::duration pause = k_first_retry_pause;
    bool has_moved = false;
    for (auto deadline = Clock::now() + m_retry_policy.retrying;;) {
      request.url = m_remote.root.substr(0, m_remote.root.size() - m_remote.prefix.size()) + path;
      attempt_http(m_remote, m_retry_policy, request, response);
      if (!response.is_success() && !has_moved && move_to_region(response.bucket_region)) {
        bucket_regions().put(m_first_root, m_remote.region);
        has_moved = true;
        continue;
      }
      if (response.object.bytes.size() > most_received + k_least_gain) {
        most_received = response.object.bytes.size();
        deadline = Clock::now() + m_retry_policy.retrying;
        pause = k_first_retry_pause;
      }
      const Clock::duration wait =
          std::max<Clock::duration>(response.retry_after, random_time(pause / 2, pause));
      const bool is_passing =
          response.is_passing || (is_s3() && s3_error_code(response.complaint) == "RequestTimeout");
      if (!is_passing || Clock::now() + wait >= deadline) {
        return response.status == 0 ? throw RemoteFault(response.fault) : response;
      }
      m_retry_policy.pause(wait);
      pause = std::min<Clock::duration>(2 * pause, k_longest_retry_pause);
    }
  }

  [[noreturn]] void refuse(const char* method, const HttpResponse& response) const {
    const long status = response.status;
    if (status == 403 && is_s3() && m_remote.user.empty()) {
      throw RemoteFault(k_unsigned_denial);
    }
    const char* remedy = "";
    if (status == 401 || status == 403) {
      remedy = is_s3() ? " (check the AWS credentials)"
                       : " (check OPKILN_REMOTE_TOKEN, or the password in OPKILN_REMOTE)";
    } else if (is_s3() && (status == 301 || status == 400)) {
      remedy = " (check AWS_REGION and the credentials)";
    } else if (status == 413 || status == 507) {
      remedy = " (it is full, or limits the size of uploads)";
    }
    const std::string code = is_s3() ? s3_error_code(response.complaint) : "";
    fail<RemoteFault>("it answered a {} with HTTP {}{}{}", method, status,
                      code.empty() ? "" : " " + code, remedy);
  }

  Remote m_remote;
  std::string m_first_root;
  RetryPolicy m_retry_policy;
};

}  // namespace

std::unique_ptr<ObjectStore> open_http_store(const Remote& remote,
                                             const RetryPolicy& retry_policy) {
  return std::make_unique<HttpStore>(remote, retry_policy);
}

}  // namespace opkiln::cache
