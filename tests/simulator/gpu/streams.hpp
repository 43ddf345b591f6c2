// Streams, events and graphs.
#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <thread>

#include "tests/simulator/gpu/memory.hpp"

namespace simulator {

struct Stream;

// A green context shares all but its default stream with its GPU's primary one.
struct Context {
  const Gpu& gpu;
  bool is_green = false;
  bool is_retained = false;
  Stream* legacy_stream = nullptr;
};

// It says which memory it has used.
struct Work {
  std::string name;
  std::function<std::vector<Use>()> run;
};

using Graph = std::vector<Work>;

struct Capture {
  u64 id;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  std::vector<Stream*> streams;  // The first began it.
  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  bool is_invalidated = false;
};

struct Stream {
  const Context& context;
  u32 id;
  bool is_blocking;  // It and the legacy stream wait for each other.
  int priority = 0;
  Clock clock;
  std::shared_ptr<Capture> capture;
  Clock captured_clock;
};

struct Event {
  const Gpu& gpu;
  Clock clock;
  std::shared_ptr<Capture> capture;
  std::chrono::steady_clock::time_point time;
};

class Timeline {
 public:
  Timeline(Memory& memory, bool checks_order) : m_memory(memory), m_checks_order(checks_order) {}

  Stream& add_stream(const Context& context, bool is_blocking);

  // Does the work at once, unless the stream is being captured.
  void submit(Stream& stream, Work work);
  void record(Event& event, Stream& stream);
  void wait(Stream& stream, const Event& event);

  // These return whether the work is done, which the host knows from then on.
  bool reach(Stream& stream, bool waits);
  bool reach(const Event& event, bool waits);
  void synchronise(const Gpu& gpu);
  // Makes the stream's later work seem unfinished until the host waits for it, or has long polled.
  void keep_busy(Stream& stream);

  // The host sees the result of a copy to pinned memory only once it has waited for it.
  void deliver_later(Stream& stream, char* target, std::string bytes);
  // For work on a GPU, whose order is checked like any other.
  void deliver_now(Range range);

  void begin_capture(Stream& stream, CUstreamCaptureMode mode);
  std::shared_ptr<Graph> end_capture(Stream& stream);
  // For a call that the capture modes may forbid. Throws, and invalidates the captures.
  void check_unsafe_call(const char* what);
  // Throws if this is a legacy stream that would wait for a stream which is being captured.
  void check_implicit_wait(const Stream& stream, bool invalidates = true);

  static CUstreamCaptureMode& capture_mode_of_thread();

 private:
  struct Delivery {
    char* target;
    std::string bytes;
    Clock clock;
  };

  void catch_up(Stream& stream);
  bool reach(const Clock& clock, bool waits);
  template <class IsDue>
  void deliver(const IsDue& is_due);
  void wait_in_capture(Stream& stream, const Event& event);

  Memory& m_memory;
  bool m_checks_order;
  std::deque<Stream> m_streams;
  Clock m_host;
  std::map<u32, u64> m_busy_from;  // A tick, for some streams.
  int m_polls_while_busy = 0;
  std::vector<Delivery> m_deliveries;
  std::vector<std::shared_ptr<Capture>> m_captures;
  u64 m_captures_begun = 0;
};

}  // namespace simulator
