#include "daemon/prewarm/recording.hpp"

#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "cache/file.hpp"
#include "client/text.hpp"
#include "daemon/build/miss.hpp"
#include "daemon/cuda/arch.hpp"
#include "daemon/op/description.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::chrono::seconds k_list_lock_patience{20};
constexpr std::chrono::milliseconds k_list_lock_poll{5};

// On NFS the lock also refreshes our view of the file, which appending alone would not.
void lock_list(cache::File& file) {
  const auto deadline = std::chrono::steady_clock::now() + k_list_lock_patience;
  try {
    while (!file.try_lock(0)) {
      if (std::chrono::steady_clock::now() > deadline) {
        client::fail("another process keeps it locked");
      }
      std::this_thread::sleep_for(k_list_lock_poll);
    }
  } catch (const std::system_error&) {
    // Lustre can be mounted without locks. Its appends are atomic, and a repeat does no harm.
  }
}

void add_to_list(const std::string& path, const std::string& entry) {
  std::filesystem::create_directories(client::parent_of(path));
  cache::File file(path, O_RDWR | O_CREAT | O_APPEND, 0666);
  lock_list(file);
  const std::string text = file.read(file.size());
  if (text.find(entry) != std::string::npos) {
    return;
  }
  if (!text.empty()) {
    read_list(path);  // So that no other kind of file is added to.
  }
  const std::string_view before = text.empty() ? list_heading() : text.ends_with('\n') ? "" : "\n";
  try {
    file.write(std::string(before) + entry);
    file.sync();
  } catch (const std::system_error&) {
    std::filesystem::resize_file(path, text.size());
    throw;
  }
}

void record(const Session& session, const std::function<ListEntry()>& entry) try {
  if (!session.settings.record.empty()) {
    add_to_list(session.settings.record, format_entry(entry()));
  }
} catch (const std::exception& error) {
  session.access.warn(fmt::format("cannot add this load to {} (OPKILN_RECORD): {}",
                                  session.settings.record, error.what()));
}

// Features beyond the level matter only to -march=native.
CpuTarget cpu_to_record(const Session& session, const std::vector<std::string>& flags) {
  const CpuTarget target = cpu_target(session.caller.cpu, session.settings.cpu);
  const bool is_native = client::join(flags, " ").find("=native") != std::string::npos;
  return is_native ? target : named_cpu_target(target.name);
}

std::vector<std::string> host_flags_of(const ListedOp& op, client::Caller caller) try {
  caller.directory = op.directory;
  return describe_op(op.spec, caller).host.options.flags;
} catch (const client::Error&) {
  return op.spec.flags;  // Its files have gone since it was loaded.
}

std::string shell_word(const std::string& word) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) || std::string_view("%+,-./:=@_").find(c) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) {
    return word;
  }
  std::string quoted = "'";
  for (const char letter : word) {
    quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  }
  return quoted + "'";
}

std::string command_for(const ListedOp& op, const Targets& targets) {
  std::string command = op.directory.empty() ? "" : "cd " + shell_word(op.directory) + " && ";
  command += "opkiln prewarm " + shell_word(op.spec.op);
  const auto add = [&](const std::string& option, const std::string& value) {
    command +=
        fmt::format(" {}{}{}", option, value.starts_with('-') ? "=" : " ", shell_word(value));
  };
  for (const auto& [name, value] : op.spec.defines) {
    add("--define", name + "=" + value);
  }
  std::ranges::for_each(op.spec.include_dirs, [&](auto& folder) { add("--include", folder); });
  std::ranges::for_each(op.spec.flags, [&](auto& flag) { add("--flag", flag); });
  std::ranges::for_each(op.kernels, [&](auto& kernel) { add("--kernel", kernel); });
  std::ranges::for_each(targets.archs, [&](auto& arch) { add("--arch", target_name(arch)); });
  std::ranges::for_each(targets.drivers, [&](int cuda) { add("--cuda", cuda_version_name(cuda)); });
  std::ranges::for_each(targets.cpus, [&](auto& cpu) { add("--cpu", cpu_spelling(cpu)); });
  return command;
}

// Inline sources and extensions do not fit on a command line, so they get a list in the store.
std::string remedy_for(const Session& session, const ListEntry& entry) {
  const auto* op = std::get_if<ListedOp>(&entry.what);
  if (op != nullptr && !op->spec.source) {
    return fmt::format("Supply it with `{}`", command_for(*op, entry.targets));
  }
  const std::string text = format_entry(entry);
  const std::string list = fmt::format("{}/missed/{}.toml", session.settings.cache_dir,
                                       cache::Digest::of(text).hex().substr(0, 12));
  try {
    add_to_list(list, text);
    return fmt::format("Supply it with `opkiln prewarm --file {}`", shell_word(list));
  } catch (const std::exception&) {
    return "Run the job with OPKILN_RECORD=ops.toml, then `opkiln prewarm --file ops.toml`";
  }
}

}  // namespace

ListEntry entry_for(const Session& session, ListedOp op, const std::optional<GpuWish>& gpu) {
  Targets targets{.cpus = {cpu_to_record(session, host_flags_of(op, session.caller))}};
  if (gpu) {
    targets.archs = {gpu->arch};
    targets.drivers = {gpu->driver};
  }
  if (!names_built_in(op.spec)) {
    op.spec.op = client::absolute(op.spec.op, op.directory);
  }
  for (std::string& folder : op.spec.include_dirs) {
    folder = client::absolute(folder, op.directory);
  }
  if (op.spec.flags.empty()) {
    op.directory.clear();
  }
  std::erase(op.kernels, "");
  return {std::move(op), targets};
}

ListEntry entry_for(const Session& session, const client::ExtensionSpec& extension) {
  const std::vector flags{client::join(extension.cflags, " "),
                          client::join(extension.cuda_cflags, " ")};
  return {extension, {.cpus = {cpu_to_record(session, flags)}}};
}

std::vector<std::string> serve_recorded(const Session& session,
                                        const std::function<ListEntry()>& entry,
                                        const std::function<std::vector<std::string>()>& serve) {
  try {
    std::vector<std::string> parts = serve();
    record(session, entry);
    return parts;
  } catch (const Miss& miss) {
    record(session, entry);
    client::fail("{} {} where compiling is allowed.", miss.what(), remedy_for(session, entry()));
  }
}

}  // namespace opkiln::daemon
