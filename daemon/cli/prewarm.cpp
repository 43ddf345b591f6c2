#include <algorithm>
#include <array>

#include "client/error.hpp"
#include "client/runtime/gpus.hpp"
#include "client/text.hpp"
#include "daemon/cli/commands.hpp"
#include "daemon/cli/report.hpp"
#include "daemon/cuda/arch.hpp"
#include "daemon/op/description.hpp"
#include "daemon/prewarm/tasks.hpp"

namespace opkiln::daemon {
namespace {

std::vector<std::string> list_option(const Invocation& invocation, const std::string& name) {
  return client::split(client::join(invocation.all(name), ","), ",; ");
}

std::vector<GpuWish> wanted_gpus(const Invocation& invocation) {
  std::vector<Arch> archs;
  std::vector<int> drivers;
  std::ranges::transform(list_option(invocation, "--cuda"), std::back_inserter(drivers),
                         parse_cuda_version);
  const client::GpuReport present = client::list_gpus();
  const auto listed = client::variable(invocation.caller.environment, "TORCH_CUDA_ARCH_LIST");
  if (invocation.has("--arch")) {
    archs = parse_arch_list(client::join(invocation.all("--arch"), ";"));
  } else if (!present.gpus.empty()) {
    for (const client::GpuInfo& gpu : present.gpus) {
      if (std::ranges::count(archs, gpu.capability, &Arch::capability) == 0) {
        archs.push_back({.capability = gpu.capability});
      }
    }
  } else if (listed && *listed != "native") {
    archs = parse_arch_list(*listed);
  } else if (!drivers.empty()) {
    client::fail("--cuda needs --arch, since this machine has no GPU.");
  }
  std::vector<GpuWish> gpus;
  for (const int driver :
       drivers.empty() ? std::vector{present.gpus.empty() ? 0 : present.driver} : drivers) {
    std::ranges::transform(archs, std::back_inserter(gpus),
                           [&](const Arch& arch) { return GpuWish{arch, driver}; });
  }
  return gpus;
}

Machines wanted_machines(const Invocation& invocation, const Session& session) try {
  Machines machines{.gpus = wanted_gpus(invocation)};
  std::ranges::transform(list_option(invocation, "--cpu"), std::back_inserter(machines.cpus),
                         named_cpu_target);
  if (machines.cpus.empty()) {
    machines.cpus.push_back(cpu_target(session.caller.cpu, session.settings.cpu));
  }
  return machines;
} catch (const client::Error& error) {
  throw UsageError(error.what());
}

std::vector<client::OpSpec> wanted_ops(const Invocation& invocation) {
  client::OpSpec options{.include_dirs = invocation.all("--include"),
                         .flags = invocation.all("--flag")};
  for (const std::string& define : invocation.all("--define")) {
    const size_t equals = define.find('=');
    options.defines[define.substr(0, equals)] =
        equals == std::string::npos ? "1" : define.substr(equals + 1);
  }
  std::vector<client::OpSpec> specs;
  for (const std::string& op : invocation.has("OP") ? invocation.all("OP") : built_in_ops()) {
    specs.push_back(options);
    specs.back().op = op;
  }
  return specs;
}

// Works in this process, not the daemon: under a scheduler nothing may be left to do on return.
int obtain_all(const Invocation& invocation, Purpose purpose) {
  const Session session(invocation.caller, purpose);
  const Machines machines = wanted_machines(invocation, session);
  Builder builder(session.settings.cache_dir, [](const std::string&) {});
  std::vector<Task> tasks;
  for (const client::OpSpec& spec : wanted_ops(invocation)) {
    std::ranges::move(tasks_for(builder, session, spec, machines), std::back_inserter(tasks));
  }
  const std::array words = purpose == Purpose::explain
                               ? std::array{"hit", "built", "miss", "failed"}
                               : std::array{"cached", "built", "missing", "failed"};
  nlohmann::json report = nlohmann::json::array();
  bool complete = true;
  run_tasks(tasks, job_limit(session.caller), [&](const TaskResult& result) {
    complete &= result.state == TaskResult::cached || result.state == TaskResult::built;
    report.push_back(
        {{"name", result.name}, {"state", words[result.state]}, {"detail", result.detail}});
    if (!invocation.has("--json")) {
      fmt::print(result.state == TaskResult::failed ? stderr : stdout, "{}: {} ({})\n",
                 words[result.state], result.name, result.detail);
      std::fflush(stdout);
    }
  });
  if (purpose == Purpose::prewarm) {
    for (const std::string& failure : builder.cache().finish_uploads(session.access)) {
      fmt::print(stderr, "failed: {}\n", failure);
      complete = false;
    }
  }
  builder.cache().flush();
  if (invocation.has("--json")) {
    print_json(report);
  }
  return complete ? 0 : 1;
}

std::vector<Option> with_shared_options(std::vector<Option> options) {
  options.insert(
      options.end(),
      {{"--arch", Option::values, "GPU architectures, such as \"8.0;9.0a\""},
       {"--cuda", Option::values, "CUDA versions of the drivers that must load the code"},
       {"--cpu", Option::values, "CPU targets, such as x86-64-v3"},
       {"--define", Option::values, "NAME=VALUE, as in load_op's defines"},
       {"--include", Option::values, "A folder, as in load_op's include_dirs"},
       {"--flag", Option::values, "A compiler flag, as in load_op's flags: --flag=-O3"},
       {"--json", Option::flag, "Print JSON"}});
  return options;
}

}  // namespace

std::vector<Subcommand> prewarm_commands() {
  return {
      {"prewarm", "Build or fetch every variant of some ops, by default for this machine",
       "opkiln prewarm\nopkiln prewarm fused_optim --arch 9.0",
       with_shared_options(
           {{"OP", Option::values, "Built-ins' names or paths; by default all built-ins"},
            {"--check", Option::flag, "Only report what is missing"}}),
       [](const Invocation& invocation) {
         return obtain_all(invocation,
                           invocation.has("--check") ? Purpose::check : Purpose::prewarm);
       }},
      {"explain", "Say whether a load would hit, and if not, what differs from the nearest record",
       "opkiln explain cpu_adam\nopkiln explain scale.cpp --define N=4",
       with_shared_options({{"OP", Option::required_value, "A built-in's name or a path"}}),
       [](const Invocation& invocation) { return obtain_all(invocation, Purpose::explain); }}};
}

}  // namespace opkiln::daemon
