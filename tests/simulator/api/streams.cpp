// Streams, events and graphs, which the driver and the runtime offer alike.
#include "tests/simulator/api/entry.hpp"

using namespace simulator;

// Defines the driver's function and the runtime's.
#define IN_BOTH(driver_name, runtime_name, parameters, work) \
  CUresult driver_name parameters {                          \
    return driver_call(__func__, [&] { work; });             \
  }                                                          \
  cudaError_t runtime_name parameters {                      \
    return runtime_call(__func__, [&] { work; });            \
  }

namespace {

Timeline& timeline() { return machine().timeline; }
Stream& stream_of(CUstream handle) { return machine().stream(handle); }
Event& event_of(CUevent handle) { return machine().events[handle]; }

void create_event(CUevent* event) {
  machine().events.give(std::make_shared<Event>(Event{Machine::context().gpu}), event);
}

// It is the host's time, and says nothing of a GPU's.
float milliseconds_between(CUevent start, CUevent end) {
  return std::chrono::duration<float, std::milli>(event_of(end).time - event_of(start).time)
      .count();
}

void end_capture(CUstream stream, CUgraph* graph) {
  *graph = nullptr;
  machine().graphs.give(timeline().end_capture(stream_of(stream)), graph);
}

void instantiate(CUgraphExec* made, CUgraph graph) {
  machine().graphs.give(std::make_shared<Graph>(machine().graphs[graph]), made);
}

}  // namespace

IN_BOTH(cuStreamCreate, cudaStreamCreateWithFlags, (CUstream * stream, unsigned flags),
        create_stream(stream, flags, 0))
IN_BOTH(cuStreamCreateWithPriority, cudaStreamCreateWithPriority,
        (CUstream * stream, unsigned flags, int priority), create_stream(stream, flags, priority))
IN_BOTH(cuStreamGetPriority, cudaStreamGetPriority, (CUstream stream, int* priority),
        *priority = stream_of(stream).priority)
IN_BOTH(cuStreamGetId, cudaStreamGetId, (CUstream stream, unsigned long long* id),
        *id = stream_of(stream).id)
IN_BOTH(cuStreamDestroy, cudaStreamDestroy, (CUstream stream), machine().streams.remove(stream))
IN_BOTH(cuStreamSynchronize, cudaStreamSynchronize, (CUstream stream),
        timeline().reach(stream_of(stream), true))
IN_BOTH(cuStreamQuery, cudaStreamQuery, (CUstream stream),
        require_ready(timeline().reach(stream_of(stream), false)))
IN_BOTH(cuStreamWaitEvent, cudaStreamWaitEvent, (CUstream stream, CUevent event, unsigned),
        timeline().wait(stream_of(stream), event_of(event)))
IN_BOTH(cuEventCreate, cudaEventCreateWithFlags, (CUevent * event, unsigned), create_event(event))
IN_BOTH(cuEventDestroy, cudaEventDestroy, (CUevent event), machine().events.remove(event))
IN_BOTH(cuEventRecord, cudaEventRecord, (CUevent event, CUstream stream),
        timeline().record(event_of(event), stream_of(stream)))
IN_BOTH(cuEventRecordWithFlags, cudaEventRecordWithFlags,
        (CUevent event, CUstream stream, unsigned),
        timeline().record(event_of(event), stream_of(stream)))
IN_BOTH(cuEventSynchronize, cudaEventSynchronize, (CUevent event),
        timeline().reach(event_of(event), true))
IN_BOTH(cuEventQuery, cudaEventQuery, (CUevent event),
        require_ready(timeline().reach(event_of(event), false)))
IN_BOTH(cuEventElapsedTime, cudaEventElapsedTime, (float* time, CUevent start, CUevent end),
        *time = milliseconds_between(start, end))
IN_BOTH(cuStreamEndCapture, cudaStreamEndCapture, (CUstream stream, CUgraph* graph),
        end_capture(stream, graph))
IN_BOTH(cuGraphInstantiateWithFlags, cudaGraphInstantiateWithFlags,
        (CUgraphExec * made, CUgraph graph, unsigned long long), instantiate(made, graph))
IN_BOTH(cuGraphGetNodes, cudaGraphGetNodes, (CUgraph graph, CUgraphNode* nodes, size_t* count),
        *count = nodes == nullptr ? machine().graphs[graph].size() : 0)
IN_BOTH(cuGraphLaunch, cudaGraphLaunch, (CUgraphExec graph, CUstream stream),
        launch_graph(graph, stream))
IN_BOTH(cuGraphDestroy, cudaGraphDestroy, (CUgraph graph), machine().graphs.remove(graph))
IN_BOTH(cuGraphExecDestroy, cudaGraphExecDestroy, (CUgraphExec graph),
        machine().graphs.remove(graph))

#undef IN_BOTH

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(made, graph, flags);
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  return runtime_call(__func__, [&] {
    const Stream& found = stream_of(stream);
    *flags = found.is_blocking || &found == found.context.legacy_stream ? 0 : cudaStreamNonBlocking;
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return driver_call(__func__, [&] { timeline().begin_capture(stream_of(stream), mode); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return runtime_call(__func__, [&] {
    timeline().begin_capture(stream_of(stream), static_cast<CUstreamCaptureMode>(mode));
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return driver_call(__func__, [&] { *status = capture_status(stream); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return runtime_call(
      __func__, [&] { *status = static_cast<cudaStreamCaptureStatus>(capture_status(stream)); });
}

// The simulator's graphs have no nodes to name.
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** /*dependencies*/,
                                     const cudaGraphEdgeData** /*edges*/, size_t* count) {
  return runtime_call(__func__, [&] {
    *status = static_cast<cudaStreamCaptureStatus>(capture_status(stream));
    const Capture* capture = stream_of(stream).capture.get();
    if (capture != nullptr && id != nullptr) {
      *id = capture->id;
    }
    if (capture != nullptr && graph != nullptr) {
      machine().graphs.give(capture->graph, graph);
    }
    if (count != nullptr) {
      *count = 0;
    }
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return driver_call(__func__, [&] { std::swap(*mode, Timeline::capture_mode_of_thread()); });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return static_cast<cudaError_t>(
      cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)));
}
