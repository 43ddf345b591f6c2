#include "daemon/recipes/jit/files.hpp"

#include <sys/auxv.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/bounded_cache.hpp"
#include "base/file_systems.hpp"
#include "cache/local/folder.hpp"
#include "cache/local/unpacked.hpp"
#include "daemon/recipes/jit/usage.hpp"

namespace opkiln::daemon {
namespace {

using namespace std::chrono_literals;

// Well within the ten minutes for which NCCL waits for a rank.
constexpr std::chrono::duration<double> k_longest_wait = 5min;
constexpr std::uint64_t k_least_room = 64 << 20;

BuildRequest request_for(const Session& session, const client::FilesSpec& spec) {
  RequestKey key(spec.kind);
  for (const auto& [name, text] : spec.named_key) {
    key.add_content(name, cache::Digest::of(text));
  }
  if (spec.named_key.empty()) {
    key.add_content("key", cache::Digest::of(pack(spec.key)));
  }
  key.add("toolchain", spec.toolchain);
  if (spec.is_native) {
    key.add("cpu", Words{session.caller.cpu.architecture} + session.caller.cpu.features);
#ifdef __aarch64__  // Where a caller lists no features.
    key.add("capabilities", fmt::format("{} {}", getauxval(AT_HWCAP), getauxval(AT_HWCAP2)));
#endif
    key.add("glibc", std::to_string(session.caller.glibc));
  }
  return {.key = key,
          .op = spec.name,
          .kind = spec.kind,
          .target = spec.target,
          .judge = [](const cache::Record&) { return Verdict{0}; }};
}

std::string jit_named_by(const client::FilesSpec& spec) { return split(spec.kind, " ").at(0); }

client::FoundFiles found_in(const cache::Entry& entry, const std::string& known) {
  const std::string digest = entry.record->artifact.hex();
  return {digest,
          digest == known ? client::NamedFiles() : unpack<client::NamedFiles>(entry.artifact)};
}

// A job with a signing key also publishes what this machine built before it had one.
std::optional<cache::Entry> find_and_offer(Builder& builder, const Session& session,
                                           const BuildRequest& request) {
  static BoundedCache<std::string, bool> offered(1 << 14);
  const std::string offer =
      publishes(session.access) ? session.access.remote + request.key.text() : "";
  if (offer.empty() || offered.find(offer)) {
    return builder.find(session, request, cache::Lookup::local);
  }
  offered.put(offer, true);
  Session offering = session;
  offering.access.offers_earlier = true;
  return builder.find(offering, request, cache::Lookup::local);
}

// Null if whoever has the lock keeps it too long. The caller then does the work as well.
std::shared_ptr<void> await_build_lock(Builder& builder, const Session& session,
                                       const BuildRequest& request) {
  const auto limit = std::min(k_longest_wait, session.settings.compile_timeout);
  std::shared_ptr<void> build_lock =
      builder.await_lock(session, request, request.key.digest(), limit);
  if (!build_lock) {
    session.access.warn(
        fmt::format("another process has been building {} for over {} s, so this one does it too",
                    request.description(), limit.count()));
  }
  return build_lock;
}

}  // namespace

client::FoundFiles find_jit_files(Builder& builder, const Session& session,
                                  const client::FilesSpec& spec,
                                  std::shared_ptr<void>& build_lock) {
  const BuildRequest request = request_for(session, spec);
  BuildRequest confirming = request;
  confirming.caller_has_copy = true;
  confirming.judge = [&](const cache::Record& record) {
    return record.artifact.hex() == spec.known ? Verdict{0} : Verdict{.mismatch = "it is another"};
  };
  if (const auto same =
          spec.known.empty() ? std::nullopt : find_and_offer(builder, session, confirming)) {
    note_jit_use(builder, session, jit_named_by(spec), *same->record, false);
    return {spec.known};
  }
  builder.cache().deliverer().expect_new_files(session.access);
  std::optional<cache::Entry> entry = find_and_offer(builder, session, request);
  if (!entry) {
    std::shared_ptr<void> taken =
        spec.takes_lock ? await_build_lock(builder, session, request) : nullptr;
    entry = builder.find(session, request, cache::Lookup::everywhere);
    build_lock = entry ? nullptr : std::move(taken);
  }
  if (!entry) {
    return {};
  }
  note_jit_use(builder, session, jit_named_by(spec), *entry->record, false);
  return found_in(*entry, spec.known);
}

client::FoundFiles keep_jit_files(Builder& builder, const Session& session,
                                  const client::FilesSpec& spec) {
  const BuildRequest request = request_for(session, spec);
  Built built{.record = {.toolchain = spec.toolchain, .compiler = cache::Compiler::foreign},
              .artifact = pack(spec.files)};
  request.complete(built, spec.compile_ms);
  if (const auto earlier = builder.find(session, request, cache::Lookup::local)) {
    builder.cache().count_compile();
    note_jit_use(builder, session, jit_named_by(spec), *earlier->record, true);
    return found_in(*earlier, built.record.artifact.hex());
  }
  cache::Access access = session.access;
  access.withholds = spec.is_withheld;
  note_jit_miss(builder, session, request);
  builder.cache().add(access, built.record, built.artifact);
  built.record.is_withheld = spec.is_withheld;
  note_jit_use(builder, session, jit_named_by(spec), built.record, true);
  return {built.record.artifact.hex()};
}

std::string jit_files_folder(const Session& session) try {
  const std::string folder = cache::unpacked_dir(session.settings.cache_dir);
  cache::make_private_folder(session.settings.cache_dir);
  cache::make_private_folder(folder);
  struct statvfs disk{};
  const bool is_usable = statvfs(folder.c_str(), &disk) == 0 && (disk.f_flag & ST_NOEXEC) == 0 &&
                         access(folder.c_str(), W_OK) == 0 && has_room(folder, k_least_room);
  return is_usable ? folder : "";
} catch (const std::runtime_error&) {
  return "";
}

}  // namespace opkiln::daemon
