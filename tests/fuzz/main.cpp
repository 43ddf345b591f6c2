// fuzz --decoder=NAME [--seeds=FOLDER] [libFuzzer's options and folders]
#include <fmt/core.h>

#include <cstdint>
#include <cstdlib>

#include "base/error.hpp"
#include "base/file.hpp"
#include "tests/fuzz/fuzzer.hpp"

namespace opkiln::fuzz {
namespace {

const Fuzzer* g_chosen = nullptr;

std::string option(char** arguments, std::string_view prefix) {
  for (; *arguments != nullptr; ++arguments) {
    if (std::string_view(*arguments).starts_with(prefix)) {
      return *arguments + prefix.size();
    }
  }
  return {};
}

const Fuzzer& fuzzer_named(std::string_view name) {
  for (const Fuzzer* fuzzer :
       {&k_message_fuzzer, &k_part_fuzzer, &k_record_fuzzer, &k_signed_record_fuzzer,
        &k_catalog_fuzzer, &k_bundle_fuzzer, &k_arch_fuzzer}) {
    if (fuzzer->name == name) {
      return *fuzzer;
    }
  }
  fail("--decoder={} names none of those in tests/fuzz/test_fuzzers.py", name);
}

}  // namespace

void require(bool holds, std::source_location place) {
  if (!holds) {
    fmt::print(stderr, "{}:{}: the requirement does not hold\n", place.file_name(), place.line());
    std::abort();
  }
}

extern "C" int LLVMFuzzerInitialize(int*, char*** arguments) {
  g_chosen = &fuzzer_named(option(*arguments, "--decoder="));
  const std::string folder = option(*arguments, "--seeds=");
  int number = 0;
  for (const std::string& seed : g_chosen->seeds()) {
    g_chosen->decode(seed);  // A seed that is refused would lead nowhere.
    if (!folder.empty()) {
      write_file(fmt::format("{}/seed-{}", folder, number++), seed);
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    g_chosen->decode({reinterpret_cast<const char*>(data), size});
  } catch (const BadData&) {
    // Refused.
  } catch (const Error&) {
    // Refused.
  }
  return 0;
}

}  // namespace opkiln::fuzz
