#include "daemon/recipes/command/line.hpp"

#include <filesystem>

#include "base/file.hpp"
#include "base/file_stamps.hpp"
#include "client/protocol/jits.hpp"
#include "daemon/inputs/depfile.hpp"
#include "daemon/recipes/command/cacheable.hpp"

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

std::string with_ending(const std::string& path, const std::string& ending) {
  return std::filesystem::path(path).replace_extension(ending);
}

// Compilers differ in which of several they take.
void require_at_most_one(const std::vector<Flag>& flags, const Words& names) {
  const auto is_named = [&](const Flag& flag) { return std::ranges::count(names, flag.name) > 0; };
  if (std::ranges::count_if(flags, is_named) > 1) {
    fail("it has {} more than once", join(names, " or "));
  }
}

DepfileRequest read_depfile_request(const std::vector<Flag>& flags, const std::string& output) {
  DepfileRequest request;
  Words targets;
  bool is_wanted = false;
  for (const Flag& flag : flags) {
    if (flag.name == "-MD" || flag.name == "-MMD") {
      is_wanted = true;
      request.has_system_headers = flag.name == "-MD";
    } else if (flag.name == "-MT" || flag.name == "-MQ") {
      targets.push_back(flag.name == "-MT" ? *flag.value : quoted_for_make(*flag.value));
    } else if (flag.name == "-MF") {
      request.path = *flag.value;
    } else if (flag.name == "-MP") {
      request.has_empty_rules = true;
    } else {
      fail("it has {}", flag.name);
    }
  }
  if (!is_wanted && !flags.empty()) {
    fail("it has {} without -MD", flags[0].name);
  }
  request.path = is_wanted && request.path.empty() ? with_ending(output, ".d") : request.path;
  request.target = targets.empty() ? quoted_for_make(output) : join(targets, " ");
  return request;
}

bool names_place(const Flag& flag) {
  return flag.effect == Effect::include_dir || flag.effect == Effect::forced_include;
}

std::vector<Flag> places_passed_on_by(const Flag& flag) {
  const Words inner = flag.name == "-Xcompiler" ? passed_on_by(flag) : Words{};
  return filtered(parse_flags(inner, Dialect::gnu), names_place);
}

// nvcc takes lists of folders, and gives its host compiler those of -Xcompiler first.
std::vector<Flag> as_nvcc_reads(const std::vector<Flag>& flags) {
  const bool has_passed_on_places =
      std::ranges::any_of(flags, [](auto& flag) { return !places_passed_on_by(flag).empty(); });
  std::vector<Flag> first;
  std::vector<Flag> rest;
  for (const Flag& flag : flags) {
    if (!names_place(flag)) {
      (has_passed_on_places && flag.name == "-Xcompiler" ? first : rest).push_back(flag);
      continue;
    }
    for (const std::string& place : split(*flag.value, ",")) {
      rest.push_back({flag.name, flag.effect, place, {flag.name, place}});
    }
  }
  return first + rest;
}

// In the order of the search, whatever that of the flags.
Words places_of(const std::vector<Flag>& options, bool is_c, const Environment& environment) {
  std::map<std::string, Words> by_flag;
  for (const Flag& option : options) {
    for (const Flag& flag :
         names_place(option) ? std::vector{option} : places_passed_on_by(option)) {
      by_flag[flag.name].push_back(*flag.value);
    }
  }
  const auto folders_in = [&](const std::string& name) {
    return split(variable(environment, name).value_or(""), ":");
  };
  return by_flag["-iquote"] + by_flag["-I"] + folders_in("CPATH") + by_flag["-isystem"] +
         folders_in(is_c ? "C_INCLUDE_PATH" : "CPLUS_INCLUDE_PATH") + by_flag["-idirafter"] +
         by_flag["-include"];
}

// The toolchain stands for the host compiler, and the number of threads changes no output.
bool shapes_object(const Flag& flag) {
  return flag.effect != Effect::operand && flag.name != "-c" && flag.name != "-x" &&
         flag.name != "-ccbin" && flag.name != "-t";
}

void require_plain_files(const CommandLine& line, const std::vector<Flag>& options,
                         const client::Caller& caller) {
  const auto whole = [&](const std::string& path) { return absolute(path, caller.directory); };
  Words files{line.source, line.output};
  append(files, line.depfile.path.empty() ? Words{} : Words{line.depfile.path});
  for (const Flag& flag : options) {
    if (flag.effect == Effect::forced_include) {
      files.push_back(*flag.value);
      if (is_present(whole(*flag.value) + ".gch") || is_present(whole(*flag.value) + ".pch")) {
        fail("it may read {} as a precompiled header", *flag.value);
      }
    }
  }
  const auto is_special = [&](const std::string& path) {
    return path == "-" || (is_present(whole(path)) && !file_stamp(whole(path)));
  };
  if (std::ranges::any_of(files, is_special) ||
      std::ranges::any_of(files + line.places,
                          [&](auto& it) { return is_per_process(whole(it)); }) ||
      file_stamp(whole(line.output)) == file_stamp(whole(line.source)) ||
      caller.environment.contains("DEPENDENCIES_OUTPUT") ||
      caller.environment.contains("SUNPRO_DEPENDENCIES")) {
    fail("it uses a pipe, a device or a depfile variable, or overwrites its source");
  }
}

}  // namespace

Dialect dialect_of(const std::string& compiler) {
  return name_of(compiler).starts_with("nvcc") ? Dialect::nvcc : Dialect::gnu;
}

CommandLine read_command_line(const Words& command, const client::Caller& caller) {
  CommandLine line{dialect_of(command[0])};
  const bool is_nvcc = line.dialect == Dialect::nvcc;
  const std::vector<Flag> flags = parse_flags({command.begin() + 1, command.end()}, line.dialect);
  std::vector<Flag> for_depfile;
  std::vector<Flag> options;
  Words sources;
  Words modes;
  for (const Flag& flag : flags) {
    // To gcc, -x holds only for what follows.
    if (!is_cacheable(flag, line.dialect) || (flag.name == "-x" && !is_nvcc && !sources.empty())) {
      fail("it has the option {}", join(flag.words, " "));
    }
    if (flag.name == "-o") {
      line.output = *flag.value;
    } else if (flag.effect == Effect::dependencies) {
      for_depfile.push_back(flag);
    } else {
      if (flag.name == "-c" || flag.name == "-dc" || flag.name == "-dw" ||
          client::asks_for_device_image(flag.name)) {
        modes.push_back(flag.name);
      }
      line.language = flag.name == "-x" ? *flag.value : line.language;
      append(line.arguments, flag.words);
      append(options, shapes_object(flag) ? std::vector{flag} : std::vector<Flag>{});
      append(sources, flag.effect == Effect::operand ? flag.words : Words{});
    }
  }
  const bool makes_image = std::ranges::any_of(modes, client::asks_for_device_image);
  if (modes.empty() || sources.size() != 1 || (makes_image && (modes.size() > 1 || !is_nvcc))) {
    fail("it does not compile just one source to an object");
  }
  for (const Words& names : {Words{"-o"}, {"-MF"}, {"-MD", "-MMD"}, {is_nvcc ? "-MT" : "-o"}}) {
    require_at_most_one(flags, names);
  }
  line.source = sources[0];
  line.language = line.language.empty() ? language_of(command[0], line.source) : line.language;
  if (line.language != "c++" && line.language != (is_nvcc ? "cu" : "c")) {
    fail("{} is in another language", line.source);
  }
  const std::string ending = makes_image ? "." + modes[0].substr(1) : ".o";
  line.output = line.output.empty() ? with_ending(name_of(line.source), ending) : line.output;
  line.depfile = read_depfile_request(for_depfile, line.output);
  options = is_nvcc ? as_nvcc_reads(options) : options;
  line.options = words_of(options);
  line.places = places_of(options, line.language == "c", caller.environment);
  require_plain_files(line, options, caller);
  return line;
}

}  // namespace opkiln::daemon
