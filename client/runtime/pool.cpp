#include "client/runtime/pool.hpp"

#include <pthread.h>

namespace opkiln::client {

void Pool::run(int threads, const ThreadWork& work) {
  std::unique_lock lock(m_mutex);
  if (m_work != nullptr) {
    lock.unlock();
    work(0);
    return;
  }
  grow(threads - 1);
  m_work = &work;
  m_open_seats = threads - 1;
  lock.unlock();
  m_seats_opened.notify_all();
  work(0);
  lock.lock();
  // Nothing is left for a thread that has not woken yet.
  m_open_seats = 0;
  m_all_left.wait(lock, [this] { return m_working == 0; });
  m_work = nullptr;
}

// If the system has no more threads to give, the job runs on fewer.
void Pool::grow(int workers) {
  const auto start = [](void* pool) -> void* { static_cast<Pool*>(pool)->serve(); };
  for (pthread_t thread{};
       m_workers < workers && pthread_create(&thread, nullptr, start, this) == 0; ++m_workers) {
    pthread_setname_np(thread, "opkiln");
    pthread_detach(thread);
  }
}

void Pool::serve() {
  std::unique_lock lock(m_mutex);
  while (true) {
    m_seats_opened.wait(lock, [this] { return m_open_seats > 0; });
    const int seat = m_open_seats--;
    ++m_working;
    lock.unlock();
    (*m_work)(seat);
    lock.lock();
    if (--m_working == 0) {
      m_all_left.notify_one();
    }
  }
}

}  // namespace opkiln::client
