#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <thread>
#include <vector>

namespace opkiln::inline base {

// Calls `work` with each index below `count`, on at most `width` threads. After an exception no
// further call begins, and that of the lowest index is thrown.
inline void parallel_for(std::size_t count, std::size_t width,
                         const std::function<void(std::size_t)>& work) {
  std::vector<std::exception_ptr> errors(count);
  std::atomic<std::size_t> next = 0;
  const auto run_remaining = [&] {
    for (std::size_t index = next++; index < count; index = next++) {
      try {
        work(index);
      } catch (const std::exception&) {
        errors[index] = std::current_exception();
        next = count;
      }
    }
  };
  std::vector<std::jthread> threads(std::min(count, width));
  std::ranges::generate(threads, [&] { return std::jthread(run_remaining); });
  threads.clear();
  for (const std::exception_ptr& error : errors) {
    if (error) {
      std::rethrow_exception(error);
    }
  }
}

}  // namespace opkiln::inline base
