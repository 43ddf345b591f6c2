#include "daemon/cli/lazy_steps.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/resource.h>

#include <nlohmann/json.hpp>
#include <thread>

#include "base/file.hpp"
#include "client/protocol/installation.hpp"
#include "client/protocol/launchers.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/cli/commands.hpp"
#include "daemon/prewarm/recording.hpp"
#include "daemon/recipes/command/command.hpp"
#include "daemon/recipes/command/deferral.hpp"

namespace opkiln::daemon {
namespace {

// With scheduler autogroups, each session gets an equal share however nice its processes are.
void take_only_idle_cycles() {
  const Descriptor group(setsid() < 0 ? -1 : open("/proc/self/autogroup", O_WRONLY | O_CLOEXEC));
  // The kernel takes ten such requests a second, from all users together.
  for (int tries = 0; tries < 1000 && write(group.get(), "19", 2) < 0 && errno == EAGAIN; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(110));
  }
  const sched_param none{};
  setpriority(PRIO_PROCESS, 0, PRIO_MAX);
  sched_setscheduler(0, SCHED_IDLE, &none);
}

// Not in the daemon, whose compiles have the daemon's share of the cores.
int compile_when_idle(const client::Caller& caller, const Words& command) {
  take_only_idle_cycles();
  const Session session(caller, Purpose::serve);
  Builder builder(session.settings.cache_dir, [](const std::string&) {});
  const client::CompileReply reply = answer_command(builder, session, {command});
  for (const auto& [path, stored] : reply.copies) {
    write_file(path, client::read_output(stored));
  }
  for (const auto& [path, bytes] : reply.files) {
    write_file(path, bytes);
  }
  fmt::print(stderr, "{}{}", reply.printed, reply.messages);
  builder.cache().finish_uploads(session.access);
  builder.cache().flush();
  if (reply.run_instead.empty()) {
    return reply.status;
  }
  Environment environment = caller.environment;
  if (reply.has_nvcc_flags) {
    environment.erase("NVCC_PREPEND_FLAGS");
    environment.erase("NVCC_APPEND_FLAGS");
  }
  return become(reply.run_instead, environment);
}

void prewarm_package(const Session& session, const std::string& name, const Words& files,
                     PrewarmReport& report) {
  const auto python = variable(session.caller.environment, "_OPKILN_PYTHON");
  if (!python) {
    fail("the list names the package {}. Run `python -m opkiln prewarm` in its environment.", name);
  }
  const Outcome outcome =
      run({.arguments =
               Words{*python, "-I", "-S", client::installation().prefix + "/_cli/lazy.py",
                     "prewarm", session.purpose == Purpose::prewarm ? "build" : "check", name} +
               files,
           .environment = session.caller.environment,
           .directory = session.caller.directory,
           .timeout = std::chrono::days(1000),
           .ends_gracefully = true});
  const Words lines = split(outcome.output, "\n");
  if (outcome.status != 0 || lines.empty() || !nlohmann::json::accept(lines.back())) {
    fail("{} could not build the files of {}:\n{}", *python, name, outcome.output);
  }
  const std::map<std::string, TaskResult::State> states{{"cached", TaskResult::cached},
                                                        {"built", TaskResult::built},
                                                        {"missing", TaskResult::missing},
                                                        {"failed", TaskResult::failed}};
  const auto outcomes = nlohmann::json::parse(lines.back()).get<std::map<std::string, Words>>();
  for (const auto& [file, said] : outcomes) {
    report.add({fmt::format("{} {}", name, file), states.at(said.at(0)), said.at(1)});
  }
}

}  // namespace

int replay_command(const Words& arguments) {
  const auto separator = std::ranges::find(arguments, "--");
  if (separator == arguments.begin() || arguments.end() - separator < 2) {
    throw UsageError("only opkiln runs this command.");
  }
  client::Caller caller = client::describe_caller();
  std::erase_if(caller.environment, [](auto& each) {
    return is_replayed(each.first) || each.first == "LD_PRELOAD" ||
           each.first == client::k_journal_variable || each.first == client::k_run_variable;
  });
  for (const std::string& setting : Words(arguments.begin() + 1, separator)) {
    const size_t equals = setting.find('=');
    caller.environment[setting.substr(0, equals)] = setting.substr(equals + 1);
  }
  const Words command(separator + 1, arguments.end());
  if (arguments[0] == "idle") {
    return compile_when_idle(caller, command);
  }
  return become(
      arguments[0] == "daemon" ? Words{client::installation().launcher()} + command : command,
      caller.environment);
}

int record_call(const Words& arguments) {
  const auto entry = [&] { return ListEntry{ListedPackage{arguments.at(0), {arguments.at(1)}}}; };
  serve_recorded(Session(client::describe_caller(), Purpose::serve), entry,
                 [] { return std::string(); });
  return 0;
}

void prewarm_packages(const Session& session, const std::vector<ListEntry>& entries,
                      PrewarmReport& report) {
  std::map<std::string, Words> files;
  for (const ListEntry& entry : entries) {
    if (const auto* package = std::get_if<ListedPackage>(&entry.what)) {
      append(files[package->name], package->files);
    }
  }
  for (const auto& [name, listed] : files) {
    prewarm_package(session, name, listed, report);
  }
}

}  // namespace opkiln::daemon
