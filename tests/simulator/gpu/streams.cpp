#include "tests/simulator/gpu/streams.hpp"

#include <algorithm>

namespace simulator {
namespace {

constexpr int k_polls_that_outlast_work = 1000;

}  // namespace

Stream& Timeline::add_stream(const Context& context, bool is_blocking) {
  return m_streams.emplace_back(Stream{context, static_cast<u32>(m_streams.size()), is_blocking});
}

void Timeline::catch_up(Stream& stream) {
  check_implicit_wait(stream);
  stream.clock.join(m_host);
  if (&stream == stream.context.legacy_stream) {
    for (const Stream& other : m_streams) {
      if (other.is_blocking && &other.context == &stream.context) {
        stream.clock.join(other.clock);
      }
    }
  } else if (stream.is_blocking) {
    stream.clock.join(stream.context.legacy_stream->clock);
  }
}

void Timeline::submit(Stream& stream, Work work) {
  if (stream.capture) {
    require(!stream.capture->is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
            "an earlier call broke the capture");
    stream.captured_clock.tick(stream.id);
    stream.capture->graph->push_back(std::move(work));
    return;
  }
  catch_up(stream);
  stream.clock.tick(stream.id);
  for (const Use& use : work.run()) {
    Allocation* allocation = m_checks_order ? m_memory.holding(use.range.begin) : nullptr;
    if (allocation != nullptr) {
      allocation->history.add(use, {work.name, stream.id, stream.clock}, m_host);
    }
  }
}

void Timeline::record(Event& event, Stream& stream) {
  require(&event.gpu == &stream.context.gpu, CUDA_ERROR_INVALID_HANDLE,
          "an event of GPU {} is recorded on GPU {}", event.gpu.index, stream.context.gpu.index);
  if (!stream.capture) {
    catch_up(stream);
  }
  event.capture = stream.capture;
  event.clock = stream.capture ? stream.captured_clock : stream.clock;
  event.time = std::chrono::steady_clock::now();
}

void Timeline::wait(Stream& stream, const Event& event) {
  if (stream.capture || event.capture) {
    wait_in_capture(stream, event);
  } else {
    catch_up(stream);
    stream.clock.join(event.clock);
  }
}

template <class IsDue>
void Timeline::deliver(const IsDue& is_due) {
  std::erase_if(m_deliveries, [&](const Delivery& delivery) {
    const bool is_now = is_due(delivery);
    if (is_now) {
      delivery.bytes.copy(delivery.target, delivery.bytes.size());
    }
    return is_now;
  });
}

void Timeline::deliver_later(Stream& stream, char* target, std::string bytes) {
  m_deliveries.push_back({target, std::move(bytes), stream.clock});
}

void Timeline::deliver_now(Range range) {
  deliver([&](const Delivery& delivery) {
    const auto begin = reinterpret_cast<u64>(delivery.target);
    return range.overlaps({begin, begin + delivery.bytes.size()});
  });
}

bool Timeline::reach(const Clock& clock, bool waits) {
  const auto is_behind = [&](const auto& busy) { return clock[busy.first] >= busy.second; };
  if (!waits && std::ranges::any_of(m_busy_from, is_behind) &&
      ++m_polls_while_busy < k_polls_that_outlast_work) {
    return false;
  }
  std::erase_if(m_busy_from, is_behind);
  m_host.join(clock);
  deliver([&](const Delivery& delivery) { return m_host.covers(delivery.clock); });
  return true;
}

bool Timeline::reach(Stream& stream, bool waits) {
  if (stream.capture) {
    stream.capture->is_invalidated = true;
    fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
         "the host cannot wait for a stream that is being captured");
  }
  catch_up(stream);
  check_unsafe_call("waiting for a stream");
  return reach(stream.clock, waits);
}

bool Timeline::reach(const Event& event, bool waits) {
  if (event.capture) {
    event.capture->is_invalidated = true;
    fail(CUDA_ERROR_CAPTURED_EVENT, "the event was recorded while its stream was being captured");
  }
  check_unsafe_call("waiting for an event");
  return reach(event.clock, waits);
}

void Timeline::synchronise(const Gpu& gpu) {
  for (Stream& stream : m_streams) {
    if (&stream.context.gpu == &gpu && stream.capture) {
      reach(stream, true);
    }
  }
  check_unsafe_call("waiting for a GPU");
  for (const Stream& stream : m_streams) {
    if (&stream.context.gpu == &gpu) {
      reach(stream.clock, true);
    }
  }
}

void Timeline::keep_busy(Stream& stream) {
  submit(stream, {"a sleep", [] { return std::vector<Use>(); }});
  if (!stream.capture) {
    m_busy_from.emplace(stream.id, stream.clock[stream.id]);
    m_polls_while_busy = 0;
  }
}

}  // namespace simulator
