#include "daemon/recipes/jit/usage.hpp"

#include <fcntl.h>
#include <fmt/chrono.h>

#include "base/file.hpp"
#include "cache/local/folder.hpp"
#include "cache/local/unpacked.hpp"
#include "daemon/build/miss.hpp"

namespace opkiln::daemon {
namespace {

constexpr size_t k_most_miss_bytes = 128 << 10;

std::string misses_path(const std::string& store) {
  return cache::unpacked_dir(store) + "/jit-misses";
}

void append_miss(const Session& session, std::string text) try {
  session.trace("{}", text);
  const std::string path = misses_path(session.settings.cache_dir);
  cache::make_private_folder(session.settings.cache_dir);
  cache::make_private_folder(parent_of(path));
  File file(path, O_WRONLY | O_CREAT | O_APPEND);
  replace_all(text, "\n", " ");
  file.write(fmt::format("{:%F %T} {}\n", fmt::localtime(std::time(nullptr)), text));
  if (file.size() > k_most_miss_bytes) {
    std::rename(path.c_str(), (path + ".earlier").c_str());
  }
} catch (const std::runtime_error&) {
  // The store tells of its own faults.
}

}  // namespace

void note_jit_use(Builder& builder, const Session& session, const std::string& jit,
                  const cache::Record& record, bool was_compiled) {
  const auto time = static_cast<std::int64_t>(record.compile_ms);
  builder.cache().count_jit(jit, was_compiled ? cache::JitCounters{.compiles = 1}
                                              : cache::JitCounters{.hits = 1, .saved_ms = time});
  session.note_jit_record(record);
}

void note_jit_miss(Builder& builder, const Session& session, const BuildRequest& request) {
  const bool is_foreign = request.kind != "command" && request.kind != "link";
  append_miss(session,
              fmt::format("{}{} is not in the cache: {}", is_foreign ? request.kind + " " : "",
                          request.description(), Miss(builder.cache(), session, request).reason));
}

void note_jit_uncached(const Session& session, const std::string& what, std::string_view why) {
  append_miss(session, fmt::format("{} cannot be cached: {}", what, why));
}

std::string latest_jit_misses(const std::string& store) {
  return head_of_file(misses_path(store) + ".earlier", 2 * k_most_miss_bytes) +
         head_of_file(misses_path(store), 2 * k_most_miss_bytes);
}

}  // namespace opkiln::daemon
