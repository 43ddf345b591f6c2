#include "daemon/prewarm/recording.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "base/bounded_cache.hpp"
#include "base/file.hpp"
#include "cache/local/folder.hpp"
#include "cache/local/unpacked.hpp"
#include "client/protocol/arch.hpp"
#include "daemon/build/miss.hpp"
#include "daemon/recipes/op/description.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::chrono::seconds k_list_lock_timeout{20};
constexpr size_t k_list_tail_bytes = 16 << 10;

// On NFS the lock also refreshes our view of the file, which appending alone would not.
void lock_list(File& file) {
  try {
    if (!file.try_lock(0, k_list_lock_timeout)) {
      fail("another process keeps it locked");
    }
  } catch (const std::system_error&) {
    // Lustre can be mounted without locks. Its appends are atomic, and a repeat does no harm.
  }
}

// The entries of a list, as far as it has been read. Each load then reads only what is new.
class KnownEntries {
 public:
  void catch_up(const std::string& path, File& file) {
    lseek(file.descriptor(), static_cast<off_t>(m_size - m_tail.size()), SEEK_SET);
    if (file.read(m_tail.size()) != m_tail) {  // Someone has edited or replaced it.
      *this = {};
      lseek(file.descriptor(), 0, SEEK_SET);
    }
    const std::string text = file.read(file.size() - std::min(m_size, file.size()));
    if (m_size == 0 && !text.empty()) {
      require_list(text, path);  // So that no other kind of file is added to.
    }
    for (size_t start = 0; (start = text.find("[[", start)) != std::string::npos;) {
      const size_t end = std::min(text.find("\n\n", start), text.size());
      m_digests.insert(cache::Digest::of(std::string_view(text).substr(start, end + 2 - start)));
      start = end;
    }
    m_size += text.size();
    m_tail += text.substr(text.size() - std::min(text.size(), k_list_tail_bytes));
    m_tail.erase(0, m_tail.size() - std::min(m_tail.size(), k_list_tail_bytes));
  }

  bool has(const std::string& entry) const { return m_digests.contains(cache::Digest::of(entry)); }
  std::string_view before_next() const {
    return m_size == 0                ? list_heading()
           : m_tail.ends_with("\n\n") ? ""
           : m_tail.ends_with('\n')   ? "\n"
                                      : "\n\n";
  }

 private:
  std::uint64_t m_size = 0;
  std::string m_tail;
  std::set<cache::Digest> m_digests;
};

void add_to_list(const std::string& path, const std::string& entry) {
  struct SharedEntries {
    std::mutex mutex;
    KnownEntries known;
  };
  static BoundedCache<std::string, std::shared_ptr<SharedEntries>> lists(64);
  std::filesystem::create_directories(parent_of(path));
  File file(path, O_RDWR | O_CREAT | O_APPEND, 0666);
  lock_list(file);
  const auto list = lists.find(path).value_or(std::make_shared<SharedEntries>());
  lists.put(path, list);
  const std::lock_guard lock(list->mutex);
  list->known.catch_up(path, file);
  if (list->known.has(entry)) {
    return;
  }
  const std::uint64_t size = file.size();
  try {
    file.write(std::string(list->known.before_next()) + entry);
    file.sync();
  } catch (const std::system_error&) {
    std::filesystem::resize_file(path, size);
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
CpuTarget cpu_to_record(const Session& session, const Words& flags) {
  const CpuTarget target = cpu_target(session.caller.cpu, session.settings.cpu);
  const bool is_native = join(flags, " ").find("=native") != std::string::npos;
  return is_native ? target : named_cpu_target(target.name);
}

Words host_flags_of(const ListedOp& op, client::Caller caller) try {
  caller.directory = op.directory;
  return describe_op(op.spec, caller).host.options.flags;
} catch (const Error&) {
  return op.spec.flags;  // Its files have gone since it was loaded.
}

std::string command_for(const ListedOp& op, const Targets& targets) {
  Words words{"opkiln", "prewarm", op.spec.op};
  const auto add = [&](const std::string& option, const std::string& value) {
    append(words, value.starts_with('-') ? Words{option + "=" + value} : Words{option, value});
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
  return (op.directory.empty() ? "" : quote_words({"cd", op.directory}) + " && ") +
         quote_words(words);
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
    return fmt::format("Supply it with `opkiln prewarm --file {}`", quote_words({list}));
  } catch (const std::exception&) {
    return "Run the job with OPKILN_RECORD=ops.toml, then `opkiln prewarm --file ops.toml`";
  }
}

}  // namespace

ListEntry entry_for(const Session& session, ListedOp op, const std::optional<GpuRequest>& gpu) {
  Targets targets{.cpus = {cpu_to_record(session, host_flags_of(op, session.caller))}};
  if (gpu) {
    targets.archs = {gpu->arch};
    targets.drivers = {gpu->driver};
  }
  if (!names_built_in(op.spec)) {
    op.spec.op = absolute(op.spec.op, op.directory);
  }
  for (std::string& folder : op.spec.include_dirs) {
    folder = absolute(folder, op.directory);
  }
  if (op.spec.flags.empty()) {
    op.directory.clear();
  }
  std::erase(op.kernels, "");
  return {std::move(op), targets};
}

ListEntry entry_for(const Session& session, const client::ExtensionSpec& extension) {
  const std::vector flags{join(extension.cflags, " "), join(extension.cuda_cflags, " ")};
  return {extension, {.cpus = {cpu_to_record(session, flags)}}};
}

std::string last_load_path(const Session& session, const std::string& name) {
  return cache::unpacked_dir(session.settings.cache_dir) + "/" + name_of(name) + ".toml";
}

void note_last_load(const Session& session, const client::ExtensionSpec& extension) try {
  const std::string path = last_load_path(session, extension.name);
  const std::string text = std::string(list_heading()) + format_entry({extension});
  if (head_of_file(path, text.size() + 1) != text) {
    cache::make_private_folder(session.settings.cache_dir);
    cache::make_private_folder(parent_of(path));
    PendingFile file(path, 0600);
    file.write(text);
    file.replace(false);
  }
} catch (const std::runtime_error&) {
  // The store tells of its own faults.
}

void record_jit_use(const Session& session, const cache::Record& used) {
  if (used.is_shareable()) {
    record(session, [&] {
      const std::string kind = used.kind == "command" || used.kind == "link" ? "" : used.kind;
      const std::string name = join(split(join({kind, used.op, used.variant}, "\n"), "\n"), " ");
      return ListEntry{ListedJitRecord{name, used.key.hex(), used.id().hex()}};
    });
  }
}

std::string serve_recorded(const Session& session, const std::function<ListEntry()>& entry,
                           const std::function<std::string()>& serve) {
  try {
    std::string reply = serve();
    record(session, entry);
    return reply;
  } catch (const Miss& miss) {
    record(session, entry);
    fail("{} {} where compiling is allowed.", miss.what(), remedy_for(session, entry()));
  }
}

}  // namespace opkiln::daemon
