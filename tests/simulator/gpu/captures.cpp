// The rules of graph capture.
#include <algorithm>

#include "tests/simulator/gpu/streams.hpp"

namespace simulator {

CUstreamCaptureMode& Timeline::capture_mode_of_thread() {
  thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return mode;
}

void Timeline::begin_capture(Stream& stream, CUstreamCaptureMode mode) {
  require(&stream != stream.context.legacy_stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
          "the legacy stream cannot be captured");
  require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is being captured already");
  stream.capture = std::make_shared<Capture>(
      Capture{++m_captures_begun, mode, std::this_thread::get_id(), {&stream}});
  stream.captured_clock = {};
  m_captures.push_back(stream.capture);
}

std::shared_ptr<Graph> Timeline::end_capture(Stream& stream) {
  const std::shared_ptr<Capture> capture = stream.capture;
  require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is not being captured");
  require(capture->streams[0] == &stream, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
          "the capture began on another stream");
  require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
              capture->thread == std::this_thread::get_id(),
          CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread");
  std::erase(m_captures, capture);
  bool is_joined = true;
  for (Stream* member : capture->streams) {
    member->capture = nullptr;
    is_joined &= stream.captured_clock.covers(member->captured_clock);
  }
  require(!capture->is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
          "an earlier call broke the capture");
  require(is_joined, CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
          "the stream has not waited for another that joined its capture");
  return capture->graph;
}

void Timeline::wait_in_capture(Stream& stream, const Event& event) {
  if (!event.capture && event.time == decltype(event.time)()) {
    return;  // It was never recorded.
  }
  if (stream.capture && stream.capture != event.capture) {
    stream.capture->is_invalidated = true;
    fail(event.capture ? CUDA_ERROR_STREAM_CAPTURE_MERGE : CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
         "a stream that is being captured waits for work outside its capture");
  }
  require(std::ranges::count(m_captures, event.capture) > 0, CUDA_ERROR_INVALID_VALUE,
          "the event's capture has ended");
  if (&stream == stream.context.legacy_stream) {
    event.capture->is_invalidated = true;
    fail(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
         "the legacy stream waits for one that is being captured");
  }
  if (!stream.capture) {
    stream.capture = event.capture;
    stream.capture->streams.push_back(&stream);
    stream.captured_clock = {};
  }
  stream.captured_clock.join(event.clock);
}

void Timeline::check_unsafe_call(const char* what) {
  const CUstreamCaptureMode own = capture_mode_of_thread();
  bool is_forbidden = false;
  for (const std::shared_ptr<Capture>& capture : m_captures) {
    const bool forbids = capture->thread == std::this_thread::get_id()
                             ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
                                   own != CU_STREAM_CAPTURE_MODE_RELAXED
                             : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                   own == CU_STREAM_CAPTURE_MODE_GLOBAL;
    capture->is_invalidated |= forbids;
    is_forbidden |= forbids;
  }
  require(!is_forbidden, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
          "{} is not permitted while a stream is being captured", what);
}

void Timeline::check_implicit_wait(const Stream& stream, bool invalidates) {
  for (const std::shared_ptr<Capture>& capture : m_captures) {
    for (const Stream* member : capture->streams) {
      if (member->is_blocking && member->context.legacy_stream == &stream) {
        capture->is_invalidated |= invalidates;
        fail(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
             "the legacy stream would wait for a blocking one that is being captured");
      }
    }
  }
}

}  // namespace simulator
