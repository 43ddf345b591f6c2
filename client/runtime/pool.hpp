#pragma once

#include <condition_variable>
#include <mutex>

#include "client/runtime/threads.hpp"

namespace opkiln::client {

// Threads that sleep between jobs and never end, so a Pool is never destroyed.
class Pool {
 public:
  // As run_on_threads. While another job has the threads, the caller works alone.
  void run(int threads, const ThreadWork& work);

 private:
  void grow(int workers);
  [[noreturn]] void serve();

  std::mutex m_mutex;
  std::condition_variable m_seats_opened;
  std::condition_variable m_all_left;
  const ThreadWork* m_work = nullptr;
  int m_workers = 0;
  int m_open_seats = 0;
  int m_working = 0;
};

}  // namespace opkiln::client
