#include "tests/simulator/gpu/operations.hpp"

namespace simulator {
namespace {

void note_launch(std::string_view name, const Shape& shape, const void* stream) {
  CallLog& log = call_log();
  if (!log.is_open()) {
    return;
  }
  log.note("kernel", name);
  log.note("grid", shape.grid);
  log.note("block", shape.block);
  log.note("dynamic_shared_bytes", shape.dynamic_shared_bytes);
  log.note("stream", reinterpret_cast<u64>(stream));
  log.note_json("cooperative", shape.is_cooperative ? "true" : "false");
  if (shape.cluster) {
    log.note("cluster", *shape.cluster);
  } else {
    log.note_json("cluster", "null");
  }
}

void note_counts(const Counts& counts) {
  CallLog& log = call_log();
  log.note("warp_instructions", counts.warp_instructions);
  log.note("thread_instructions", counts.thread_instructions);
  log.note("loaded_bytes", counts.loaded_bytes);
  log.note("stored_bytes", counts.stored_bytes);
  log.note("sectors", counts.sectors);
  log.note("shared_bytes", counts.shared_bytes);
}

std::string gather_parameters(const std::vector<Range>& places, void* const* arguments,
                              std::string_view packed) {
  std::string bytes(places.empty() ? 0 : places.back().end, '\0');
  if (packed.size() >= bytes.size()) {
    return std::string(packed);
  }
  for (std::size_t index = 0; index < places.size(); ++index) {
    require(arguments != nullptr && arguments[index] != nullptr, CUDA_ERROR_INVALID_VALUE,
            "the kernel has {} parameters", places.size());
    std::memcpy(&bytes[places[index].begin], arguments[index], places[index].size());
  }
  return bytes;
}

// Null for a launch that is to be dropped.
const Program* program_to_run(Kernel& kernel) {
  if (machine().launches == Launches::drop) {
    call_log().note("dropped", "as all are");
    return nullptr;
  }
  try {
    return &kernel.program();
  } catch (const Error& error) {
    if (machine().launches == Launches::run) {
      fail(error.code, "{}; in {}", error.what(), kernel.name);
    }
    call_log().note("dropped", error.what());
    return nullptr;
  }
}

// grid.sync() counts arrivals there, and always leaves the count where it can start again.
u64 grid_workspace(const Gpu& gpu) {
  static auto& addresses = *new std::map<int, u64>();
  u64& address = addresses[gpu.index];
  address = address != 0 ? address : machine().memory.allocate(gpu, 8).range.begin;
  std::memset(machine().memory.holding(address)->host(address), 0, 8);
  return address;
}

std::vector<Use> run_kernel(const Kernel& kernel, const Program& program, const Shape& shape,
                            std::string_view parameters, const Pieces& live) {
  Machine& all = machine();
  const Gpu& gpu = kernel.module.gpu;
  const int resident = kernel.resident_blocks(shape.block.volume(), shape.dynamic_shared_bytes);
  Launch launch{.program = program,
                .shape = shape,
                .parameters = parameters,
                .find_region =
                    [&](u64 address, u64 bytes) {
                      const Region region =
                          all.memory.region_for(gpu, {address, address + bytes}, live);
                      all.timeline.deliver_now(region.range);
                      return region;
                    },
                .checks = all.checks,
                .resident_blocks = static_cast<u64>(resident) * gpu.multiprocessors,
                .grid_workspace = shape.is_cooperative ? grid_workspace(gpu) : 0,
                .is_reversed = all.launch_count++ % 2 == 1,
                .counts_sectors = call_log().is_open()};
  try {
    run_grid(launch);
  } catch (const Error& error) {
    fail(error.code, "{}; in {}", error.what(), kernel.name);
  }
  note_counts(launch.counts);
  std::vector<Use> uses;
  for (const auto& [begin, region] : launch.regions) {
    for (const Access access : {Access::read, Access::atomic, Access::write}) {
      const Range range = region.touched[static_cast<u8>(access)];
      if (!range.is_empty() && begin != launch.grid_workspace) {
        uses.push_back({range, access});
      }
    }
  }
  return uses;
}

void submit_nothing(Stream& stream) {
  machine().timeline.submit(stream, {"", [] { return std::vector<Use>(); }});
}

}  // namespace

void launch_kernel(Kernel& kernel, Shape shape, const void* handle, void* const* arguments,
                   std::string_view packed) {
  note_launch(kernel.name, shape, handle);
  Stream& stream = machine().stream(handle);
  Machine::require_current(kernel.module.gpu, "kernel");
  Machine::require_current(stream.context.gpu, "stream");
  kernel.check_launch(shape);
  call_log().note("registers", kernel.facts.registers);
  const Program* program = program_to_run(kernel);
  if (program == nullptr) {
    submit_nothing(stream);
    return;
  }
  // A graph goes on using the tensors that were alive when it was captured.
  const Pieces& now = machine().memory.pieces;
  const auto then = stream.capture ? std::make_shared<Pieces>(now) : nullptr;
  const std::string parameters = gather_parameters(kernel.facts.parameters, arguments, packed);
  const auto run = [=, &kernel, &now] {
    return run_kernel(kernel, *program, shape, parameters, then ? *then : now);
  };
  machine().timeline.submit(stream, {kernel.name, run});
}

void drop_launch(std::string_view name, const Shape& shape, const void* stream) {
  note_launch(name, shape, stream);
  call_log().note("dropped", "as all are");
  submit_nothing(machine().stream(stream));
}

Shape with_attributes(Shape shape, const CUlaunchAttribute* attributes, unsigned count) {
  for (const CUlaunchAttribute* it = attributes; it < attributes + count; ++it) {
    if (it->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) {
      shape.is_cooperative = it->value.cooperative != 0;
    } else if (it->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      shape.cluster = {it->value.clusterDim.x, it->value.clusterDim.y, it->value.clusterDim.z};
    } else {
      require(it->id == CU_LAUNCH_ATTRIBUTE_IGNORE || it->id == CU_LAUNCH_ATTRIBUTE_PRIORITY ||
                  it->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE ||
                  it->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
              CUDA_ERROR_INVALID_VALUE, "the simulator has no launch attribute {}",
              static_cast<int>(it->id));
    }
  }
  return shape;
}

CUstreamCaptureStatus capture_status(const void* handle) {
  const Stream& stream = machine().stream(handle);
  machine().timeline.check_implicit_wait(stream, false);
  return !stream.capture                  ? CU_STREAM_CAPTURE_STATUS_NONE
         : stream.capture->is_invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                          : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

void launch_graph(const void* graph, const void* stream) {
  const std::shared_ptr<Graph> kept = machine().graphs.find(graph);
  for (const Work& work : *kept) {
    machine().timeline.submit(machine().stream(stream), work);
  }
}

}  // namespace simulator
