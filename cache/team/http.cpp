#include "cache/team/http.hpp"

#include <curl/curl.h>

#include <algorithm>
#include <mutex>
#include <vector>

namespace opkiln::cache {
namespace {

constexpr std::size_t k_max_idle_handles = 4;
constexpr std::size_t k_max_error_body = 64 << 10;
constexpr long k_max_redirects = 3;

using CurlHandle = std::unique_ptr<CURL, void (*)(CURL*)>;

// A handle keeps its connections open, which saves the next request a TLS handshake.
class HandlePool {
 public:
  static HandlePool& instance() {
    static auto* const pool = new HandlePool;  // Outlives every thread, and OpenSSL's clean-up.
    return *pool;
  }

  CurlHandle take() {
    const std::lock_guard lock(m_mutex);
    if (m_idle.empty()) {
      return {curl_easy_init(), curl_easy_cleanup};
    }
    CurlHandle handle = std::move(m_idle.back());
    m_idle.pop_back();
    return handle;
  }

  void give_back(CurlHandle handle) {
    curl_easy_reset(handle.get());
    const std::lock_guard lock(m_mutex);
    if (m_idle.size() < k_max_idle_handles) {
      m_idle.push_back(std::move(handle));
    }
  }

 private:
  HandlePool() { curl_global_init(CURL_GLOBAL_DEFAULT); }

  std::mutex m_mutex;
  std::vector<CurlHandle> m_idle;
};

const char* or_null(const std::string& text) { return text.empty() ? nullptr : text.c_str(); }

// libcurl's fuller messages can quote the proxy's URL, and so its password.
[[noreturn]] void fail_transfer(CURLcode code) {
  const char* remedy = "";
  if (code == CURLE_OPERATION_TIMEDOUT) {
    remedy = " (see OPKILN_REMOTE_TIMEOUT)";
  } else if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    remedy = " (set OPKILN_REMOTE_CA to the file of its CA)";
  }
  fail<RemoteFault>("{}{}", curl_easy_strerror(code), remedy);
}

class Transfer {
 public:
  Transfer(const Remote& remote, const Patience& patience, const std::string& name,
           const std::string& payload)
      : m_handle(HandlePool::instance().take()), m_stop(patience.stop) {
    set(CURLOPT_URL, (remote.root + "/" + name).c_str());
    set(CURLOPT_USERAGENT, "opkiln/" OPKILN_VERSION);
    set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
    set(CURLOPT_PROXY, remote.proxy.c_str());
    set(CURLOPT_NOPROXY, remote.no_proxy.c_str());
    set(CURLOPT_CAINFO, or_null(remote.ca_file));
    set(CURLOPT_CAPATH, or_null(remote.ca_folder));
    set(CURLOPT_PROXY_CAINFO, or_null(remote.ca_file));
    limit_time(patience);
    authenticate(remote, payload);
  }
  ~Transfer() {
    HandlePool::instance().give_back(std::move(m_handle));
    curl_slist_free_all(m_headers);
  }

  template <class Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(m_handle.get(), option, value);
  }

  void add_header(const std::string& line) {
    m_headers = curl_slist_append(m_headers, line.c_str());
  }

  HttpResponse perform(std::size_t limit) {
    m_limit = std::max(limit, k_max_error_body);
    set(CURLOPT_HTTPHEADER, m_headers);
    set(CURLOPT_MAXFILESIZE_LARGE, static_cast<curl_off_t>(m_limit));
    set(CURLOPT_WRITEDATA, this);
    set(CURLOPT_WRITEFUNCTION, receive);
    const CURLcode code = curl_easy_perform(m_handle.get());
    curl_easy_getinfo(m_handle.get(), CURLINFO_RESPONSE_CODE, &m_response.status);
    const bool is_too_long = code == CURLE_FILESIZE_EXCEEDED || code == CURLE_WRITE_ERROR;
    if (code != CURLE_OK && !is_too_long) {
      fail_transfer(code);
    }
    if (is_too_long && m_response.is_success()) {
      fail<BadData>("it is over the limit of {} bytes", limit);
    }
    return std::move(m_response);
  }

 private:
  void limit_time(const Patience& patience) {
    using std::chrono::ceil, std::chrono::milliseconds, std::chrono::seconds;
    const long left = ceil<milliseconds>(patience.deadline - Clock::now()).count();
    set(CURLOPT_TIMEOUT_MS, std::clamp<long>(left, 1, INT32_MAX));
    const long stall = std::min<long>(ceil<seconds>(patience.stall).count(), INT16_MAX);
    set(CURLOPT_CONNECTTIMEOUT, stall);
    set(CURLOPT_LOW_SPEED_TIME, stall);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_QUICK_EXIT, 1L);  // Or a timeout would still wait for the name resolver.
    set(CURLOPT_NOPROGRESS, 0L);
    set(CURLOPT_XFERINFODATA, this);
    set(CURLOPT_XFERINFOFUNCTION, should_stop);
  }

  void authenticate(const Remote& remote, const std::string& payload) {
    if (!remote.user.empty()) {
      set(CURLOPT_USERNAME, remote.user.c_str());
      set(CURLOPT_PASSWORD, remote.password.c_str());
    }
    if (remote.kind == Remote::Kind::s3 && !remote.user.empty()) {
      set(CURLOPT_AWS_SIGV4, fmt::format("aws:amz:{}:s3", remote.region).c_str());
      // libcurl before 8.0 leaves this out.
      add_header("x-amz-content-sha256: " + Digest::of(payload).hex());
      if (!remote.token.empty()) {
        add_header("x-amz-security-token: " + remote.token);
      }
    } else if (remote.kind == Remote::Kind::http && !remote.token.empty()) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, remote.token.c_str());
    }
  }

  static std::size_t receive(char* data, std::size_t, std::size_t size, void* transfer) {
    auto& self = *static_cast<Transfer*>(transfer);
    if (self.m_response.body.size() + size > self.m_limit) {
      return 0;
    }
    self.m_response.body.append(data, size);
    return size;
  }

  static int should_stop(void* transfer, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return static_cast<Transfer*>(transfer)->m_stop.stop_requested() ? 1 : 0;
  }

  CurlHandle m_handle;
  std::stop_token m_stop;
  curl_slist* m_headers = nullptr;
  std::size_t m_limit = 0;
  HttpResponse m_response;
};

}  // namespace

HttpResponse http_get(const Remote& remote, const Patience& patience, const std::string& name,
                      std::size_t limit) {
  Transfer transfer(remote, patience, name, "");
  if (remote.kind == Remote::Kind::http) {
    // A cache on the way would hide what another publisher has just written.
    transfer.add_header("Cache-Control: no-cache");
    // libcurl keeps its own authentication from other hosts and ports, but not S3's headers.
    transfer.set(CURLOPT_FOLLOWLOCATION, 1L);
    transfer.set(CURLOPT_MAXREDIRS, k_max_redirects);
    transfer.set(CURLOPT_REDIR_PROTOCOLS_STR,
                 remote.root.starts_with("https:") ? "https" : "http,https");
  }
  return transfer.perform(limit);
}

HttpResponse http_put(const Remote& remote, const Patience& patience, const std::string& name,
                      const std::string& bytes) {
  Transfer transfer(remote, patience, name, bytes);
  transfer.set(CURLOPT_CUSTOMREQUEST, "PUT");
  transfer.set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(bytes.size()));
  transfer.set(CURLOPT_POSTFIELDS, bytes.data());
  transfer.add_header("Content-Type: application/octet-stream");
  return transfer.perform(0);
}

}  // namespace opkiln::cache
