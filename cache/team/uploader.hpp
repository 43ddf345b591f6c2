// Works off the queue of uploads in the local store. The queue names only the remote and the
// record; credentials and the signing key are those of the latest caller, and stay in memory.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "cache/team/object_store.hpp"

namespace opkiln::cache {

class Store;
struct Record;
struct Upload;

class Uploader {
 public:
  Uploader(Store& store, Report log) : m_store(store), m_log(std::move(log)) {}

  // Call for each record that is to be published, and say whether the store's queue took it.
  void submit(const Access& access, const Record& record, bool is_queued);
  std::int64_t queued() const { return m_queued; }  // Ever, through this object.

  // Cheap enough for every hit: once in a while, starts on what an earlier daemon or fault left.
  void resume(const Access& access);

  // Returns a message for each upload that failed.
  std::vector<std::string> finish(const Access& access);
  bool is_busy() const;

  // The ids of the records that were published for a prewarm.
  std::set<Digest> published() const;

  // Waits that long for the work in the background, and then says what is left of it, if anything.
  std::string await(Clock::duration longest);

 private:
  class Batch;
  enum class Retry { now, after_pause };

  // Uploads in the background, unless this remote has just failed.
  void start(const Access& access);
  // Has finish() report a build that will never be uploaded.
  void note_lost(const Access& access, const Upload& upload,
                 const std::string& why =
                     "the local cache could not keep it (check the disk and OPKILN_MAX_SIZE)");
  void run(const std::stop_token& stop);
  std::vector<std::string> drain(const Access& access, Retry retry, const std::stop_token& stop);

  Store& m_store;
  Report m_log;
  std::atomic<std::int64_t> m_queued = 0;

  std::mutex m_draining;
  std::map<Digest, Clock::time_point> m_paused_until;  // By Remote::identity().

  mutable std::mutex m_mutex;
  std::condition_variable_any m_wake;
  // All by Access::remote.
  std::map<std::string, Access> m_waiting;
  std::map<std::string, Clock::time_point> m_next_resume;
  std::map<std::string, std::vector<std::string>> m_lost;
  std::map<std::string, std::string> m_last_failures;  // By Remote::queue, for each one worked on.
  std::set<Digest> m_published;
  bool m_is_working = false;
  std::jthread m_thread;  // Last, so that it stops first.
};

}  // namespace opkiln::cache
