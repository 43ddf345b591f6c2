#include "daemon/prewarm/tasks.hpp"

#include <algorithm>
#include <atomic>
#include <thread>

#include "daemon/build/miss.hpp"
#include "daemon/cuda/arch.hpp"
#include "daemon/op/device_code.hpp"
#include "daemon/op/device_scan.hpp"
#include "daemon/op/host_library.hpp"
#include "daemon/op/variants.hpp"

namespace opkiln::daemon {
namespace {

std::string name_of(const GpuWish& gpu) {
  return target_name(gpu.arch) +
         (gpu.driver == 0 ? "" : " on CUDA " + cuda_version_name(gpu.driver));
}

void add_device_tasks(Builder& builder, const Session& session, const OpDescription& op,
                      const std::vector<GpuWish>& gpus, std::vector<Task>& tasks) {
  const Obtained scan = obtain_device_scan(builder, session, op);
  tasks.push_back({op.name + " kernel list", [scan] { return scan; }});
  std::vector<std::string> variants = expand_variants(op.variants);
  if (std::ranges::count(client::decode_functions(scan.entry.record->signatures),
                         client::FunctionKind::kernel, &client::Function::kind) > 0) {
    variants.emplace_back();
  }
  const auto sources = std::make_shared<DeviceSources>(device_sources(op, scan.entry.artifact));
  for (const GpuWish& gpu : gpus) {
    for (const std::string& variant : variants) {
      tasks.push_back({fmt::format("{} {} for {}", op.name, variant.empty() ? "kernels" : variant,
                                   name_of(gpu)),
                       [&builder, &session, sources, variant, gpu] {
                         return obtain_device_code(builder, session, *sources, variant, gpu);
                       }});
    }
  }
}

TaskResult run_task(const Task& task) try {
  const Obtained obtained = task.obtain();
  return {task.name, obtained.compiled ? TaskResult::built : TaskResult::cached,
          obtained.entry.record->toolchain};
} catch (const Miss& miss) {
  return {task.name, TaskResult::missing, miss.reason};
} catch (const std::exception& error) {
  return {task.name, TaskResult::failed, error.what()};
}

}  // namespace

std::vector<Task> tasks_for(Builder& builder, const Session& session, const client::OpSpec& spec,
                            const Machines& machines) {
  std::vector<Task> tasks;
  std::string name = spec.op;
  try {
    const auto op = std::make_shared<OpDescription>(describe_op(spec, session.caller));
    for (const CpuTarget& cpu :
         op->host.sources.empty() ? std::vector<CpuTarget>{} : machines.cpus) {
      tasks.push_back({op->name + " for " + cpu.name, [&builder, &session, op, cpu] {
                         return obtain_host_library(builder, session, *op, cpu);
                       }});
    }
    if (!op->device.sources.empty()) {
      name = op->name + " kernel list";
      add_device_tasks(builder, session, *op, machines.gpus, tasks);
    }
  } catch (const std::exception&) {
    tasks.push_back({name, [error = std::current_exception()]() -> Obtained {
                       std::rethrow_exception(error);
                     }});
  }
  return tasks;
}

void run_tasks(const std::vector<Task>& tasks, int threads,
               const std::function<void(const TaskResult&)>& finished) {
  std::atomic<size_t> next = 0;
  std::mutex reporting;
  std::vector<std::jthread> pool(std::min<size_t>(threads, tasks.size()));
  for (std::jthread& thread : pool) {
    thread = std::jthread([&] {
      for (size_t index = next++; index < tasks.size(); index = next++) {
        const TaskResult result = run_task(tasks[index]);
        const std::lock_guard lock(reporting);
        finished(result);
      }
    });
  }
}

}  // namespace opkiln::daemon
