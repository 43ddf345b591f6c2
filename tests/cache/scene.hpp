// What the cache's tests share.
#pragma once

#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/file.hpp"
#include "cache/cache.hpp"
#include "cache/local/store.hpp"
#include "cache/outgoing.hpp"
#include "tests/support/catch.hpp"

namespace opkiln::cache::test {

namespace fs = std::filesystem;

inline std::string read_bytes(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

inline void write_bytes(const fs::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

// Bytes that do not compress.
inline std::string noise(const std::string& seed, std::size_t size) {
  std::string bytes;
  for (Digest block = Digest::of(seed); bytes.size() < size;
       block = Digest::of(bytes.substr(bytes.size() - 32))) {
    bytes.append(block.bytes.begin(), block.bytes.end());
  }
  bytes.resize(size);
  return bytes;
}

struct Build {
  Record record;
  std::string artifact;

  explicit Build(const std::string& op, const std::string& target = "x86-64",
                 std::size_t size = 200)
      : artifact(noise(op + target, size)) {
    record = {.key = Digest::of(op),
              .fingerprint = Digest::of("toolchain"),
              .artifact = Digest::of(artifact),
              .artifact_size = size,
              .requirements = {"x86_64", {"avx", "avx2"}, "sm_90", 12040, 2028, {"libc.so.6"}},
              .op = op,
              .kind = "host",
              .variant = "variant",
              .target = target,
              .toolchain = "Clang 19",
              .compile_ms = 70,
              .details = "signatures",
              .inputs = "inputs",
              .key_parts = "parts",
              .compiler = Compiler::system,
              .messages = "messages",
              .link_inputs = "link inputs",
              .link_folders = 2,
              .preprocessed = {Digest::of("text")}};
  }
};

struct Folder {
  fs::path path = fs::temp_directory_path() / ("opkiln-test-" + unique_token());

  Folder() { fs::create_directory(path); }
  Folder(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
  std::string operator/(const std::string& name) const { return path / name; }
};

// A store, a daemon's Cache on it, and a caller's settings.
struct Machine {
  Folder folder;
  std::string directory = folder / "store";
  Access access;
  std::string warnings;
  std::optional<Cache> cache;

  explicit Machine(Access settings = {}) : access(std::move(settings)) {
    access.warn = [this](const std::string& warning) { warnings += warning + "\n"; };
    restart();
  }

  void restart() { cache.emplace(directory, nullptr); }
  void add(const Build& build) { cache->add(access, build.record, build.artifact); }

  // Whether a lookup for this build's key and target returns exactly this build.
  bool serves(const Build& build, Lookup lookup = Lookup::everywhere) {
    const Rank rank = [&](const Record& record) {
      return record.target == build.record.target ? std::optional(0) : std::nullopt;
    };
    const std::optional<Entry> entry = cache->find(access, build.record.key, rank, lookup);
    if (entry && (entry->artifact != build.artifact ||
                  (*entry->record != build.record &&
                   (!entry->is_foreign || *entry->record != redacted(build.record))))) {
      throw std::logic_error("a wrong entry was served");
    }
    return entry.has_value();
  }

  Store store() const {
    return {directory, StoreMode::writable, [](const std::string&) {}};
  }
  Usage usage() {
    cache->flush();
    return store().usage();
  }
  std::int64_t count(Counter counter) { return usage().counters[counter]; }
  std::string database() const { return directory + "/store.db"; }
  void run_sql(const char* sql) const {
    store().write([&](Connection& connection) { connection.run_script(sql); });
  }
};

struct Team {
  Folder folder;
  SigningKey key = SigningKey::generate(folder / "team");
  std::string remote = "file://" + folder / "shared";

  Team() { fs::create_directory(folder / "shared"); }

  Access publisher() const { return {.remote = remote, .signing_key = folder / "team.key"}; }
  Access reader() const { return {.remote = remote, .trusted_keys = {folder / "team.pub"}}; }

  void publish(const Build& build) const {
    Machine machine(publisher());
    machine.access.prewarm = true;
    machine.add(build);
    REQUIRE(machine.cache->finish_uploads(machine.access).empty());
  }
  std::string slot(const Build& build) const {
    return folder / ("shared/v1/keys/" + build.record.key.hex() + ".0");
  }
  std::string blob(const Build& build) const {
    return folder / ("shared/v1/blobs/" + build.record.artifact.hex());
  }
};

}  // namespace opkiln::cache::test
