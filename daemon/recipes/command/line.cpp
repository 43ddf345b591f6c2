#include "daemon/recipes/command/line.hpp"

#include <filesystem>

#include "daemon/inputs/depfile.hpp"

namespace opkiln::daemon {
namespace {

std::string language_of(const std::string& compiler, const std::string& source) {
  const std::string ending = std::filesystem::path(source).extension();
  if (ending == ".c") {
    return contains(name_of(compiler), "++") ? "c++" : "c";
  }
  const Words of_cxx{".cpp", ".cc", ".cxx", ".c++", ".cp", ".C", ".CPP"};
  return std::ranges::count(of_cxx, ending) > 0 ? "c++" : ending == ".cu" ? "cu" : "";
}

std::string with_ending(const std::string& path, const char* ending) {
  return std::filesystem::path(path).replace_extension(ending);
}

DepfileWish read_depfile_wish(const std::vector<Flag>& flags, const std::string& output) {
  DepfileWish wish;
  Words targets;
  bool is_wanted = false;
  for (const Flag& flag : flags) {
    if (flag.name == "-MD" || flag.name == "-MMD") {
      is_wanted = true;
      wish.has_system_headers = flag.name == "-MD";
    } else if (flag.name == "-MT" || flag.name == "-MQ") {
      targets.push_back(flag.name == "-MT" ? *flag.value : quoted_for_make(*flag.value));
    } else if (flag.name == "-MF") {
      wish.path = *flag.value;
    } else if (flag.name == "-MP") {
      wish.has_empty_rules = true;
    } else {
      fail("it has {}", flag.name);
    }
  }
  if (!is_wanted && !flags.empty()) {
    fail("it has {} without -MD", flags[0].name);
  }
  wish.path = is_wanted && wish.path.empty() ? with_ending(output, ".d") : wish.path;
  wish.target = targets.empty() ? quoted_for_make(output) : join(targets, " ");
  return wish;
}

// Its effect depends on, or goes to, something that no record holds.
bool reaches_outside(const Flag& flag) {
  const auto passed_on_does = [](const Flag& inner) {
    return inner.effect == Effect::dependencies || reaches_outside(inner);
  };
  return flag.effect == Effect::unaccounted || flag.effect == Effect::side_output ||
         flag.name == "-v" || flag.name == "-H" || flag.words[0].starts_with("-Wa,-a") ||
         (flag.effect == Effect::target && flag.value == "native") ||
         (flag.effect == Effect::for_compiler &&
          std::ranges::any_of(parse_flags(passed_on_by(flag), Dialect::gnu), passed_on_does));
}

// The toolchain stands for the host compiler, and the number of threads changes no output.
bool shapes_object(const Flag& flag) {
  return flag.effect != Effect::operand && flag.name != "-c" && flag.name != "-x" &&
         flag.name != "-ccbin" && flag.name != "-t";
}

bool is_device(const std::string& path) { return path == "-" || path.starts_with("/dev/"); }

}  // namespace

Dialect dialect_of(const std::string& compiler) {
  return name_of(compiler).starts_with("nvcc") ? Dialect::nvcc : Dialect::gnu;
}

CommandLine read_command_line(const Words& command, const client::Caller& caller) {
  CommandLine line{dialect_of(command[0])};
  std::vector<Flag> for_depfile;
  Words sources;
  bool compiles = false;
  for (const Flag& flag : parse_with_response_files({command.begin() + 1, command.end()},
                                                    line.dialect, caller.directory)) {
    if (flag.name == "-o") {
      line.output = *flag.value;
    } else if (flag.effect == Effect::dependencies) {
      for_depfile.push_back(flag);
    } else if (reaches_outside(flag)) {
      fail("opkiln cannot replay what {} does", join(flag.words, " "));
    } else {
      compiles |= flag.name == "-c" || flag.name == "-dc" || flag.name == "-dw";
      // To gcc, it holds only for what follows.
      if (flag.name == "-x" && (sources.empty() || line.dialect == Dialect::nvcc)) {
        line.language = *flag.value;
      }
      const bool is_place =
          flag.effect == Effect::include_dir || flag.effect == Effect::forced_include;
      append(line.arguments, flag.words);
      append(line.options, shapes_object(flag) ? flag.words : Words{});
      append(line.places, is_place ? Words{*flag.value} : Words{});
      append(sources, flag.effect == Effect::operand ? flag.words : Words{});
    }
  }
  if (!compiles || sources.size() != 1) {
    fail("it does not compile just one source to an object");
  }
  line.source = sources[0];
  line.language = line.language.empty() ? language_of(command[0], line.source) : line.language;
  line.output = line.output.empty() ? with_ending(name_of(line.source), ".o") : line.output;
  line.depfile = read_depfile_wish(for_depfile, line.output);
  if (line.language != "c++" && line.language != (line.dialect == Dialect::nvcc ? "cu" : "c")) {
    fail("{} is in another language", line.source);
  }
  if (std::ranges::any_of(Words{line.source, line.output, line.depfile.path}, is_device) ||
      caller.environment.contains("DEPENDENCIES_OUTPUT") ||
      caller.environment.contains("SUNPRO_DEPENDENCIES")) {
    fail("it reads or writes something other than plain files");
  }
  return line;
}

}  // namespace opkiln::daemon
