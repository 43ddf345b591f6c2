#include "daemon/toolchain/flag_fixes.hpp"

#include "base/error.hpp"
#include "base/file.hpp"
#include "base/file_stamps.hpp"

namespace opkiln::daemon {
namespace {

// 20 for a torch whose header tests "__cplusplus < 202002L".
int standard_of_torch(const Roots& roots) {
  static FileMemo<int> memo;
  for (const Root& root : roots) {
    if (root.path.ends_with("/torch/include")) {
      const std::string header = root.path + "/ATen/ATen.h";
      return memo.of_files({header}, [&] {
        const std::string date = rest_of_line(head_of_file(header, 4096), "__cplusplus < 20");
        return std::atoi(date.substr(0, 2).c_str());
      });
    }
  }
  return 0;
}

// Of what follows "c++" or "gnu++". The drafts have names of their own.
int year_of_standard(const std::string& name) {
  const std::map<std::string, int> others{{"98", 0},  {"0x", 11}, {"1y", 14}, {"1z", 17},
                                          {"2a", 20}, {"2b", 23}, {"2c", 26}};
  return others.contains(name) ? others.at(name) : std::atoi(name.c_str());
}

}  // namespace

std::string raise_standard(Words& words, Dialect dialect, const Roots& roots) {
  const int needed = standard_of_torch(roots);
  if (needed == 0) {
    return "";
  }
  const std::vector<Flag> flags = parse_flags(words, dialect);
  const std::string asked = value_of(flags, "-std");
  const size_t year = asked.find("++") + 2;
  // Compilers of some years have C++17 as their default.
  if ((asked.empty() ? 17 : year_of_standard(asked.substr(year))) >= needed ||
      (!asked.empty() && !contains(asked, "++"))) {
    return "";
  }
  const char* usual = dialect == Dialect::gnu ? "gnu++" : "c++";
  const std::string raised =
      fmt::format("-std={}{}", asked.empty() ? usual : asked.substr(0, year), needed);
  words.clear();
  for (Flag flag : flags) {
    if (flag.effect == Effect::for_compiler && !asked.empty()) {
      replace_all(flag.words.back(), "-std=" + asked, raised);
    }
    append(words, flag.name == "-std" ? Words{} : flag.words);
  }
  words.push_back(raised);
  return fmt::format("this torch needs C++{}, so {} takes the place of {}", needed, raised,
                     asked.empty() ? "the compiler's default" : "-std=" + asked);
}

}  // namespace opkiln::daemon
