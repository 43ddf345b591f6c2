// S3, or any server with GET and PUT.
#include <algorithm>
#include <cctype>
#include <thread>

#include "base/file.hpp"
#include "cache/team/http.hpp"

namespace opkiln::cache {
namespace {

constexpr int k_http_attempts = 3;
constexpr std::chrono::milliseconds k_retry_pause{50};
constexpr std::size_t k_max_marker_size = 64;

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

bool is_passing_fault(long status) { return status == 429 || (status >= 500 && status <= 504); }

class HttpStore : public ObjectStore {
 public:
  HttpStore(Remote remote, const Patience& patience)
      : m_remote(std::move(remote)), m_patience(patience) {}

  std::optional<std::string> get(const std::string& name, std::size_t limit) override {
    HttpResponse response = persist([&] { return http_get(m_remote, m_patience, name, limit); });
    if (response.is_success()) {
      return std::move(response.body);
    }
    // To one who may not list the bucket, S3 denies access to whatever is absent.
    const std::string code = s3_error_code(response.body);
    if ((response.status == 404 && code != "NoSuchBucket") || (is_s3() && code == "AccessDenied")) {
      return std::nullopt;
    }
    refuse("GET", response);
  }

  void put(const std::string& name, const std::string& bytes) override { replace(name, bytes); }

  void replace(const std::string& name, const std::string& bytes) override {
    const HttpResponse response =
        persist([&] { return http_put(m_remote, m_patience, name, bytes); });
    if (!response.is_success()) {
      refuse("PUT", response);
    }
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
    replace(name + ".taken", "1");
    const std::optional<std::string> last_token = get(name + ".claim", k_max_marker_size);
    if (!last_token) {
      fail<RemoteFault>("it does not serve what was just uploaded (may this user read?)");
    }
    if (last_token != token) {
      return false;
    }
    replace(name, bytes);
    return true;
  }

  bool is_taken(const std::string& name) override {
    return get(name + ".taken", k_max_marker_size).has_value();
  }

  bool needs_index() const override { return true; }

 private:
  bool is_s3() const { return m_remote.kind == Remote::Kind::s3; }

  template <class Request>
  HttpResponse persist(const Request& request) const {
    for (int attempt = 1;; ++attempt) {
      HttpResponse response = request();
      if (!is_passing_fault(response.status) || attempt == k_http_attempts ||
          Clock::now() + attempt * k_retry_pause > m_patience.deadline) {
        return response;
      }
      std::this_thread::sleep_for(attempt * k_retry_pause);
    }
  }

  [[noreturn]] void refuse(const char* method, const HttpResponse& response) const {
    const long status = response.status;
    const char* remedy = "";
    if (status == 401 || status == 403) {
      remedy = is_s3() ? " (check the AWS credentials)"
                       : " (check OPKILN_REMOTE_TOKEN, or the password in OPKILN_REMOTE)";
    } else if (is_s3() && (status == 301 || status == 400)) {
      remedy = " (check AWS_REGION and the credentials)";
    } else if (status == 413 || status == 507) {
      remedy = " (it is full, or limits the size of uploads)";
    }
    const std::string code = is_s3() ? s3_error_code(response.body) : "";
    fail<RemoteFault>("it answered a {} with HTTP {}{}{}", method, status,
                      code.empty() ? "" : " " + code, remedy);
  }

  Remote m_remote;
  const Patience& m_patience;
};

}  // namespace

std::unique_ptr<ObjectStore> open_http_store(const Remote& remote, const Patience& patience) {
  return std::make_unique<HttpStore>(remote, patience);
}

}  // namespace opkiln::cache
