#include "cache/outgoing.hpp"

#include <array>

#include "cache/details.hpp"
#include "cache/key_parts.hpp"
#include "cache/local/store.hpp"

namespace opkiln::cache {
namespace {

using namespace std::string_view_literals;

// Their values are opkiln's own words, or names that the record shows anyway.
constexpr std::array k_public_key_parts{"format"sv,    "architecture"sv, "compiler"sv, "language"sv,
                                        "toolchain"sv, "Python"sv,       "kernel"sv,   "sources"sv};

// They put macros, source lines or the command line into the compiler's output.
constexpr std::array k_quoting_flags{
    "-g3"sv,          "-ggdb3"sv,          "-fdebug-macro"sv,         "-gembed-source"sv,
    "-src-in-ptx"sv,  "--source-in-ptx"sv, "-frecord-command-line"sv, "-grecord-command-line"sv,
    "-fverbose-asm"sv};

// For the same where no flag shows it, as when $CXX is a script that adds one.
constexpr std::array k_quoting_sections{".debug_macro\0"sv, ".zdebug_macro\0"sv,
                                        ".GCC.command.line\0"sv};
constexpr std::size_t k_longest_section_name = 32;

std::string objection_to(const Record& record) {
  if (record.version == 1) {
    return "the first release built it, and kept its comments (`opkiln prewarm` on a publisher "
           "builds it anew)";
  }
  for (const auto& [name, value] : decode_key_parts(record.key_parts)) {
    for (const std::string& word : split(value, " ,=:{}\"'")) {
      if (std::ranges::count(k_quoting_flags, word) > 0) {
        return fmt::format("{} puts source text into it (build without that flag)", word);
      }
    }
  }
  return "";
}

}  // namespace

Record redacted(Record record) {
  record.messages.clear();
  if (has_details<Transcript>(record)) {
    auto said = details_of<Transcript>(record);
    said.printed = said.messages = "";
    record.details = pack(said);
  }
  KeyParts parts = decode_key_parts(record.key_parts);
  for (auto& [name, value] : parts) {
    if (!value.empty() && !is_digest_part(value) &&
        std::ranges::count(k_public_key_parts, name) == 0) {
      value = digest_part(Digest::of(value));
    }
  }
  record.key_parts = encode_key_parts(parts);
  return record;
}

std::optional<Outgoing> prepare_to_share(Store& store, const Row& row) {
  Outgoing outgoing{redacted(*row.record), Spool::spilling_into(store.database().directory()),
                    objection_to(*row.record)};
  if (!outgoing.objection.empty()) {
    return outgoing;
  }
  // A wheel holds its package's text by design, and a JIT's client chooses the files that it keeps.
  std::string window;  // A name may lie across two pieces.
  const Sink inspect = [&](std::string_view piece) {
    window.erase(0, window.size() - std::min(window.size(), k_longest_section_name));
    window += piece;
    for (const std::string_view name : k_quoting_sections) {
      if (memmem(window.data(), window.size(), name.data(), name.size()) != nullptr) {
        outgoing.objection = fmt::format(
            "its section {} holds source text (build without -g3 or -frecord-gcc-switches)",
            name.substr(0, name.size() - 1));
      }
    }
  };
  if (!store.pour_artifact(row, row.record->compiler == Compiler::foreign ? Sink() : inspect,
                           [&](std::string_view piece) { outgoing.compressed.append(piece); })) {
    return std::nullopt;
  }
  return outgoing;
}

}  // namespace opkiln::cache
