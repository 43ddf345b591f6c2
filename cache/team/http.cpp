#include "cache/team/http.hpp"

#include <curl/curl.h>

#include <algorithm>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

namespace opkiln::cache {
namespace {

constexpr std::size_t k_max_idle_handles = 32;
constexpr std::size_t k_max_error_body = 64 << 10;
constexpr long k_max_redirects = 3;

// A transfer that moves less than this for the time of a stall has stalled.
constexpr curl_off_t k_least_progress_bytes = 1024;
constexpr int k_transfer_poll_ms = 50;

// Only a multi handle lets us look at the clock more than once a second.
struct CurlHandle {
  std::unique_ptr<CURLM, CURLMcode (*)(CURLM*)> multi{curl_multi_init(), curl_multi_cleanup};
  std::unique_ptr<CURL, void (*)(CURL*)> easy{curl_easy_init(), curl_easy_cleanup};
};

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
      return {};
    }
    CurlHandle handle = std::move(m_idle.back());
    m_idle.pop_back();
    return handle;
  }

  void give_back(CurlHandle handle) {
    curl_multi_remove_handle(handle.multi.get(), handle.easy.get());
    curl_easy_reset(handle.easy.get());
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

class Transfer {
 public:
  Transfer(const Remote& remote, const HttpRequest& request, HttpResponse& response)
      : m_handle(HandlePool::instance().take()), m_request(request), m_response(response) {
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_USERAGENT, "opkiln/" OPKILN_VERSION);
    set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
    set(CURLOPT_PROXY, remote.proxy.c_str());
    set(CURLOPT_NOPROXY, remote.no_proxy.c_str());
    set(CURLOPT_CAINFO, or_null(remote.ca_file));
    set(CURLOPT_CAPATH, or_null(remote.ca_folder));
    set(CURLOPT_PROXY_CAINFO, or_null(remote.ca_file));
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_QUICK_EXIT, 1L);  // Or giving up would still wait for the name resolver.
    set(CURLOPT_WRITEDATA, this);
    set(CURLOPT_WRITEFUNCTION, receive);
    authenticate(remote);
    if (request.method == "GET") {
      prepare_download(remote);
    } else if (request.upload != nullptr) {
      prepare_upload();
    } else {
      set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
    }
    set(CURLOPT_HTTPHEADER, m_headers);
  }
  ~Transfer() {
    HandlePool::instance().give_back(std::move(m_handle));
    curl_slist_free_all(m_headers);
  }

  void perform(const RetryPolicy& retry_policy) {
    m_response = {.object = std::move(m_response.object), .version = m_response.version};
    const CURLcode code = await_end(retry_policy);
    if (is_success() && (m_is_too_long || is_stated_too_long())) {
      fail<BadData>("it is over the limit of {} bytes", m_request.limit);
    }
    if (code != CURLE_OK && !m_is_too_long) {
      describe_fault(code);
      return;
    }
    begin_body();
    const long status = m_response.status = info<long>(CURLINFO_RESPONSE_CODE);
    m_response.is_passing = status == 408 || status == 429 || status == 500 ||
                            (status >= 502 && status <= 504) || (status >= 520 && status <= 524);
    m_response.retry_after = std::chrono::seconds(info<curl_off_t>(CURLINFO_RETRY_AFTER));
    m_response.bucket_region = header("x-amz-bucket-region");
    m_response.object.modified = std::max<curl_off_t>(info<curl_off_t>(CURLINFO_FILETIME_T), 0);
  }

 private:
  template <class Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(m_handle.easy.get(), option, value);
  }

  template <class Value>
  Value info(CURLINFO which) const {
    Value value = 0;
    curl_easy_getinfo(m_handle.easy.get(), which, &value);
    return value;
  }

  std::string header(const char* name) const {
    curl_header* found = nullptr;
    curl_easy_header(m_handle.easy.get(), name, 0, CURLH_HEADER, -1, &found);
    return found == nullptr ? "" : found->value;
  }

  void add_header(const std::string& line) {
    m_headers = curl_slist_append(m_headers, line.c_str());
  }

  bool is_success() const { return info<long>(CURLINFO_RESPONSE_CODE) / 100 == 2; }

  bool is_stated_too_long() const {
    return m_request.method == "GET" &&
           std::cmp_greater(info<curl_off_t>(CURLINFO_CONTENT_LENGTH_DOWNLOAD_T), m_request.limit);
  }

  void authenticate(const Remote& remote) {
    if (!remote.user.empty()) {
      set(CURLOPT_USERNAME, remote.user.c_str());
      set(CURLOPT_PASSWORD, remote.password.c_str());
    }
    if (remote.kind == Remote::Kind::s3 && !remote.user.empty()) {
      set(CURLOPT_AWS_SIGV4, fmt::format("aws:amz:{}:s3", remote.region).c_str());
      Hasher payload;
      if (m_request.upload != nullptr) {
        m_request.upload->pour_into([&](std::string_view piece) { payload.add(piece); });
      }
      add_header("x-amz-content-sha256: " + payload.finish().hex());
      if (!remote.token.empty()) {
        add_header("x-amz-security-token: " + remote.token);
      }
    } else if (remote.kind == Remote::Kind::http && !remote.token.empty()) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, remote.token.c_str());
    }
  }

  void prepare_download(const Remote& remote) {
    set(CURLOPT_FILETIME, 1L);
    set(CURLOPT_BUFFERSIZE, 256L << 10);
    if (!m_response.version.empty()) {
      add_header(fmt::format("Range: bytes={}-", m_response.object.bytes.size()));
      add_header("If-Range: " + m_response.version);
    }
    if (remote.kind == Remote::Kind::http) {
      // A cache on the way would hide what another publisher has just written.
      add_header("Cache-Control: no-cache");
      // libcurl keeps its own authentication from other hosts and ports, but not S3's headers.
      set(CURLOPT_FOLLOWLOCATION, 1L);
      set(CURLOPT_MAXREDIRS, k_max_redirects);
      set(CURLOPT_REDIR_PROTOCOLS_STR, remote.root.starts_with("https:") ? "https" : "http,https");
    }
  }

  void prepare_upload() {
    set(CURLOPT_UPLOAD, 1L);
    set(CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(m_request.upload->size()));
    set(CURLOPT_READDATA, this);
    set(CURLOPT_READFUNCTION, supply);
    set(CURLOPT_SEEKDATA, this);
    set(CURLOPT_SEEKFUNCTION, rewind);
    add_header("Content-Type: application/octet-stream");
    if (m_request.upload->size() < k_max_error_body) {
      set(CURLOPT_EXPECT_100_TIMEOUT_MS, 0L);  // Waiting for leave would cost a round trip.
    }
  }

  curl_off_t progress() const {
    const curl_off_t bytes =
        info<curl_off_t>(CURLINFO_SIZE_DOWNLOAD_T) + info<curl_off_t>(CURLINFO_SIZE_UPLOAD_T);
    return bytes / k_least_progress_bytes +
           (info<curl_off_t>(CURLINFO_CONNECT_TIME_T) > 0 ? 1 : 0) +
           (info<curl_off_t>(CURLINFO_APPCONNECT_TIME_T) > 0 ? 1 : 0);
  }

  CURLcode await_end(const RetryPolicy& retry_policy) {
    CURLM* const multi = m_handle.multi.get();
    curl_multi_add_handle(multi, m_handle.easy.get());
    curl_off_t seen = 0;
    for (auto moved = Clock::now(); !retry_policy.stop.stop_requested();) {
      int count = 0;
      curl_multi_perform(multi, &count);
      if (const CURLMsg* ended = curl_multi_info_read(multi, &count)) {
        return ended->data.result;
      }
      if (const curl_off_t made = progress(); made != seen) {
        seen = made;
        moved = Clock::now();
      } else if (Clock::now() - moved >= retry_policy.stall) {
        break;
      }
      curl_multi_poll(multi, nullptr, 0, k_transfer_poll_ms, nullptr);
    }
    return CURLE_OPERATION_TIMEDOUT;
  }

  // libcurl's fuller messages can quote the proxy's URL, and so its password.
  void describe_fault(CURLcode code) {
    const bool is_distrusted =
        code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
    m_response.fault =
        code == CURLE_OPERATION_TIMEDOUT
            ? "it did not answer in time (see OPKILN_REMOTE_TIMEOUT)"
            : fmt::format("{}{}", curl_easy_strerror(code),
                          is_distrusted ? " (set OPKILN_REMOTE_CA to the file of its CA)" : "");
    m_response.is_passing = !is_distrusted && code != CURLE_TOO_MANY_REDIRECTS &&
                            code != CURLE_UNSUPPORTED_PROTOCOL && code != CURLE_URL_MALFORMAT;
  }

  // A server may answer a request for the rest with the whole.
  void begin_body() {
    if (!std::exchange(m_has_begun, true) && is_success()) {
      if (info<long>(CURLINFO_RESPONSE_CODE) != 206) {
        m_response.object.bytes.clear();
      }
      const std::string tag = header("ETag");
      m_response.version = tag.starts_with('"') ? tag : "";
    }
  }

  static std::size_t receive(char* data, std::size_t, std::size_t size, void* transfer) {
    auto& self = *static_cast<Transfer*>(transfer);
    HttpResponse& response = self.m_response;
    self.begin_body();
    if (self.is_success() && self.m_request.method == "GET") {
      response.object.bytes.append({data, size});
      self.m_is_too_long =
          response.object.bytes.size() > self.m_request.limit || self.is_stated_too_long();
    } else {
      self.m_is_too_long = response.complaint.append(data, size).size() > k_max_error_body;
    }
    return self.m_is_too_long ? 0 : size;
  }

  static std::size_t supply(char* data, std::size_t, std::size_t size, void* transfer) try {
    auto& self = *static_cast<Transfer*>(transfer);
    const std::size_t count = self.m_request.upload->piece_at(self.m_sent, size).copy(data, size);
    self.m_sent += count;
    return count;
  } catch (const std::system_error&) {
    return CURL_READFUNC_ABORT;
  }

  static int rewind(void* transfer, curl_off_t offset, int) {
    static_cast<Transfer*>(transfer)->m_sent = offset;
    return CURL_SEEKFUNC_OK;
  }

  CurlHandle m_handle;
  const HttpRequest& m_request;
  HttpResponse& m_response;
  curl_slist* m_headers = nullptr;
  std::uint64_t m_sent = 0;
  bool m_has_begun = false;
  bool m_is_too_long = false;
};

}  // namespace

std::string percent_encoded(const std::string& text) {
  const std::unique_ptr<char, void (*)(void*)> encoded(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  return encoded.get();
}

void attempt_http(const Remote& remote, const RetryPolicy& retry_policy, const HttpRequest& request,
                  HttpResponse& response) {
  Transfer(remote, request, response).perform(retry_policy);
}

}  // namespace opkiln::cache
