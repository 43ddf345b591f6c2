#include "cache/delivery.hpp"

#include "base/file_systems.hpp"
#include "cache/local/folder.hpp"
#include "cache/local/unpacked.hpp"

namespace opkiln::cache {
namespace {

constexpr std::size_t k_large_artifact_size = 1 << 20;

bool wants_file(const Destination& destination, const Record& record) {
  return destination.form == Form::file ||
         (destination.form == Form::file_if_large && record.artifact_size > k_large_artifact_size);
}

// The sink must not throw, or a store would take the fault for its own.
bool copy_to(const std::string& path, mode_t mode, const ReadArtifact& read) try {
  PendingFile file(path, mode);
  std::exception_ptr fault;
  const bool is_sound = read([&](std::string_view piece) {
    try {
      file.write(fault ? std::string_view() : piece);
    } catch (const std::system_error&) {
      fault = std::current_exception();
    }
  });
  if (fault) {
    std::rethrow_exception(fault);
  }
  if (is_sound) {
    file.replace(false);
  }
  return is_sound;
} catch (const std::system_error& error) {
  fail("cannot write {}. Set TMPDIR to a folder with room.", error.what());
}

}  // namespace

bool Deliverer::deliver(const Access& access, Entry& entry, const Destination& destination,
                        const ReadArtifact& read) {
  if (!destination.path.empty()) {
    return copy_to(destination.path, 0644, read);
  }
  if (destination.form == Form::none) {
    return read({});
  }
  if (wants_file(destination, *entry.record) && !try_to_unpack(access, entry, read)) {
    return false;
  }
  entry.artifact.reserve(entry.file.empty() ? entry.record->artifact_size : 0);
  return !entry.file.empty() || read([&](std::string_view piece) { entry.artifact += piece; });
}

bool Deliverer::deliver_stored(const Access& access, Entry& entry, const Destination& destination,
                               const ReadArtifact& read) {
  const Record& record = *entry.record;
  if (!wants_file(destination, record)) {
    return destination.form == Form::unread || deliver(access, entry, destination, read);
  }
  const std::lock_guard lock(m_unpacking[record.artifact.bytes[0] % m_unpacking.size()]);
  entry.file = is_unpacked(record) ? unpacked_path(record) : "";
  return !entry.file.empty() || deliver(access, entry, destination, read);
}

void Deliverer::move_to_file(const Access& access, Entry& entry) {
  try_to_unpack(access, entry, [&](const Sink& sink) { return sink(entry.artifact), true; });
  if (!entry.file.empty()) {
    std::string().swap(entry.artifact);
  }
}

void Deliverer::trim_if_due() {
  if (const std::uint64_t limit = m_trim_due_to.exchange(0)) {
    trim_unpacked_files(m_store, limit);
  }
}

// Debuggers and profilers show the name.
std::string Deliverer::unpacked_path(const Record& record) const {
  return fmt::format("{}/{}.{}.{}", unpacked_dir(m_store), name_of(record.op).substr(0, 100),
                     record.artifact.hex(), record.kind == "command" ? "o" : "so");
}

bool Deliverer::is_unpacked(const Record& record) const try {
  require_private(m_store);
  return file_digest(unpacked_path(record)) == record.artifact;
} catch (const Error&) {
  return false;
}

// False if the artifact is unsound. The entry gets no file if the store cannot hold one.
bool Deliverer::try_to_unpack(const Access& access, Entry& entry, const ReadArtifact& read) try {
  const Record& record = *entry.record;
  if (record.artifact_size > access.max_size / 2) {
    return true;
  }
  const std::shared_ptr<void> afterwards(nullptr, [&](void*) { expect_new_files(access); });
  make_private_folder(m_store);
  if (!has_room(m_store, record.artifact_size)) {
    return true;
  }
  make_private_folder(unpacked_dir(m_store));
  entry.file = copy_to(unpacked_path(record), 0500, read) ? unpacked_path(record) : "";
  return !entry.file.empty();
} catch (const BadData&) {
  throw;
} catch (const std::runtime_error&) {
  return true;
}

}  // namespace opkiln::cache
