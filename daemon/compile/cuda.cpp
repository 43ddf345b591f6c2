// NVRTC, in a process of its own, and nvcc. Both run in the scratch folder.
#include <filesystem>

#include "client/protocol/installation.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/compile/tools.hpp"
#include "daemon/toolchain/cuda/discovery.hpp"

namespace opkiln::daemon {
namespace {

constexpr std::string_view k_address_prefix = "opkiln_kernel_address_";

bool makes_ptx(const CudaPlan& plan) { return plan.target.starts_with("compute_"); }

std::string within(const ToolRun& run, std::string text) {
  replace_all(text, run.scratch / "", "");
  return text;
}

// nvcc splits its arguments at commas and hands them to a shell, and both compilers write paths
// into their output. So they see each folder through a link with a plain name.
std::string link_name(size_t root) { return fmt::format("opkiln-folder-{}", root); }

Words linked_root_arguments(const ToolRun& run, const Roots& roots) {
  Words words;
  for (size_t index = 0; index < roots.size(); ++index) {
    const Root::Role role = roots[index].role;
    std::filesystem::create_directory_symlink(roots[index].prefix(),
                                              run.scratch / link_name(index));
    if (role != Root::source && role != Root::toolchain) {
      words.push_back((role == Root::include  ? "-I"
                       : role == Root::system ? "-isystem="
                       : role == Root::quote  ? "-Xcompiler=-iquote,"
                                              : "-Xcompiler=-idirafter,") +
                      link_name(index));
    }
  }
  return words;
}

std::string with_real_folders(std::string text, const Roots& roots) {
  for (size_t index = 0; index < roots.size() && contains(text, "opkiln-folder-"); ++index) {
    replace_all(text, link_name(index) + "/", roots[index].prefix());
  }
  return text;
}

// The GPU sets the target, and an op's device code is one unit, so a relocatable image would not
// load. NVRTC takes a value only after an equals sign.
Words image_arguments(const ToolRun& run) {
  const CudaPlan& plan = *run.unit.toolchain.cuda;
  const bool is_nvrtc = plan.toolchain.compiler == CudaCompiler::nvrtc;
  const std::vector<Flag> flags = parse_flags(run.unit.flags, Dialect::nvcc);
  const std::string standard = value_of(flags, "-std");
  const char* newest = plan.toolchain.version >= 11000 ? "c++17" : "c++14";
  Words words{"-arch=" + plan.target, "-std=" + (standard.empty() ? newest : standard)};
  for (const Flag& flag : flags) {
    const bool is_for_nvcc =
        flag.effect == Effect::host_code || flag.effect == Effect::side_output ||
        flag.effect == Effect::for_compiler || flag.effect == Effect::for_linker ||
        (flag.name == "-Xptxas" && makes_ptx(plan));
    if (flag.effect != Effect::target && flag.name != "-std" && flag.name != "-ccbin" &&
        flag.name != "-rdc" && !(is_nvrtc && is_for_nvcc)) {
      const std::string name = flag.name == "-Xptxas" ? "--ptxas-options" : flag.name;
      words.push_back(flag.value ? name + "=" + *flag.value : flag.words[0]);
    }
  }
  return words + linked_root_arguments(run, run.unit.set.roots);
}

std::string check_image(const ToolRun& run, const Outcome& outcome) {
  const CudaPlan& plan = *run.unit.toolchain.cuda;
  std::string log =
      trimmed_end(within(run, with_real_folders(outcome.output, run.unit.set.roots)), "\n");
  if (outcome.status == 0) {
    return log;
  }
  const std::string message =
      fmt::format("{} failed to compile for {}:\n{}", plan.toolchain.label(), plan.target, log);
  if (plan.toolchain.compiler == CudaCompiler::nvrtc) {
    throw NeedsAnotherCompiler(message + "\n" + k_nvcc_advice);
  }
  throw Error(message);
}

// Line tables name the working directory. A relative path of the same length moves no offset.
void finish_image(const ToolRun& run, const std::string& path) {
  const CudaPlan& plan = *run.unit.toolchain.cuda;
  std::string image = client::read_output(path);
  if (!(makes_ptx(plan) ? contains(image, ".target") : image.starts_with("\177ELF"))) {
    fail("{} made no loadable image for {}. Remove any flag that changes its kind of output.",
         plan.toolchain.label(), plan.target);
  }
  const std::string folder = real_path(run.scratch.path());
  replace_all(image, folder, "." + std::string(folder.size() - 1, '/'));
  write_file(run.output, makes_ptx(plan) && image.back() != '\0' ? image + '\0' : image);
}

// Macros go in the file because nvcc splits a -D at commas and hands it to a shell. Taking an
// address instantiates a kernel, and leaves its symbol where the PTX shows it.
std::string image_wrapper(const ToolRun& run) {
  const CompileUnit& unit = run.unit;
  std::string text;
  for (std::string macro : unit.set.options.defines) {
    const std::size_t equals = macro.find('=');
    text += fmt::format("#undef {}\n", macro.substr(2, macro.find_first_of("=(") - 2));
    if (macro[1] == 'D') {
      macro = equals == std::string::npos ? macro + " 1" : macro.replace(equals, 1, " ");
      text += fmt::format("#define {}\n", macro.substr(2));
    }
  }
  for (const std::string& header : unit.set.options.forced_includes) {
    text += fmt::format("#include \"{}\"\n", within(run, header));
  }
  text += fmt::format("#include \"{}\"\n", unit.set.sources[0].place.name);
  for (std::size_t index = 0; index < unit.kernels.size(); ++index) {
    text +=
        fmt::format("__device__ auto {}{} = {};\n", k_address_prefix, index, unit.kernels[index]);
  }
  return text;
}

std::string symbols_in_ptx(const CompileUnit& unit, const std::string& ptx) {
  std::string symbols;
  for (size_t index = 0; index < unit.kernels.size(); ++index) {
    const std::string rest = rest_of_line(ptx, fmt::format("{}{} = ", k_address_prefix, index));
    if (rest.empty()) {
      fail("{} built nothing at {}", unit.toolchain.label, unit.kernels[index]);
    }
    // A variable's is spelled generic(NAME).
    symbols += split(rest.substr(0, rest.find(';')), "()").back() + "\n";
  }
  return symbols;
}

// As a response file for the host compiler, since no shell reads that.
std::string maps_to_real_folders(const Roots& roots) {
  std::string text;
  for (size_t index = 0; index < roots.size(); ++index) {
    text += fmt::format("-ffile-prefix-map={}/=", link_name(index));
    for (const char c : roots[index].prefix()) {
      text += {'\\', c};
    }
    text += '\n';
  }
  return text;
}

// nvcc cannot read stdin. It gets the user's file if that holds the text, and else a copy.
Words object_arguments(const ToolRun& run) {
  const CompileUnit& unit = run.unit;
  const Source& source = unit.set.sources[0];
  const std::string folder = link_name(source.place.root);
  Words words{"-c", "-x", "cu", folder + "/" + source.place.name};
  if (cache::file_digest(unit.source_path()) != cache::Digest::of(source.text)) {
    write_file(run.scratch / source.place.name, source.text);
    words.back() = source.place.name;
    words.push_back("-Xcompiler=-iquote," + folder);
  }
  if (!unit.toolchain.is_clang) {
    words.emplace_back("-Xcompiler=-fno-canonical-system-headers");
  }
  if (unit.keeps_paths) {
    write_file(run.scratch / "opkiln_paths", maps_to_real_folders(unit.all_roots()));
    words.emplace_back("-Xcompiler=@opkiln_paths");
  }
  Words macros = unit.set.options.macro_arguments();
  for (size_t index = 0; index < unit.set.roots.size(); ++index) {
    if (const Root& root = unit.set.roots[index]; !root.forced.empty()) {
      std::ranges::replace(macros, root.prefix() + root.forced,
                           link_name(index) + "/" + root.forced);
    }
  }
  return words + macros + linked_root_arguments(run, unit.all_roots()) + unit.flags +
         Words{"-o", name_of(run.output)};
}

}  // namespace

Words host_macros_in(const Words& flags) {
  Words macros;
  for (const Flag& flag : parse_flags(flags, Dialect::nvcc)) {
    if (flag.effect == Effect::for_compiler) {
      std::ranges::copy_if(
          passed_on_by(flag), std::back_inserter(macros),
          [](const std::string& word) { return word.size() > 2 && word.starts_with("-D"); });
    }
  }
  return macros;
}

ToolResult run_nvrtc(const ToolRun& run) {
  const CompileUnit& unit = run.unit;
  const CudaInstall& nvrtc = unit.toolchain.cuda->toolchain;
  const std::string image =
      makes_ptx(*unit.toolchain.cuda) ? "opkiln_unit.ptx" : "opkiln_unit.cubin";
  Words arguments{client::installation().nvrtc_runner(), "compile", nvrtc.path, nvrtc.builtins,
                  unit.set.sources[0].place.name,        image};
  // All that NVRTC sees is device code, so a function needs no __device__.
  append(arguments, unit.kernels + Words{"--", "-default-device"});
  if (nvrtc.version >= 12090) {
    arguments.emplace_back("--no-cache");  // Its cache would load the driver and call cuInit.
  }
  append(arguments, image_arguments(run) + unit.set.options.defines + host_macros_in(unit.flags));
  arguments.emplace_back("--pre-include=opkiln_implied.h");
  for (const std::string& header : unit.set.options.forced_includes) {
    arguments.push_back("--pre-include=" + within(run, header));
  }
  for (const std::string& folder : Words{nvrtc_libc_dir()} + nvrtc.include_dirs) {
    arguments.push_back("-I" + folder);
  }
  const std::string log = check_image(
      run, run.session.run({arguments, nvrtc_environment(nvrtc.path), run.scratch.path()}));
  finish_image(run, run.scratch / image);
  // It does not say what it read, so all that it could have counts.
  return {log,
          {.files = unit.set.options.forced_includes, .is_partial = true},
          client::read_output(run.scratch / (image + ".symbols"))};
}

ToolResult run_nvcc(const ToolRun& run) {
  const CompileUnit& unit = run.unit;
  const CudaPlan& plan = *unit.toolchain.cuda;
  const bool is_image = unit.kind == UnitKind::image;
  const std::string kind = makes_ptx(plan) ? "ptx" : "cubin";
  Words arguments{plan.toolchain.path, "-ccbin", plan.host_compiler, "-MD", "-MF", "opkiln_unit.d"};
  if (is_image) {
    write_file(run.scratch / "opkiln_unit.cu", image_wrapper(run));
    append(arguments, {"--keep", "opkiln_unit.cu", "-" + kind, "-o", "opkiln_unit." + kind});
  }
  Command command = compiler_command(
      run.session, arguments + (is_image ? image_arguments(run) : object_arguments(run)), ".");
  command.directory = run.scratch.path();
  Outcome outcome = run.session.run(command);
  const Roots roots = unit.all_roots();
  ToolResult result{.readings = {.is_partial = is_image}};
  if (is_image) {
    result.messages = check_image(run, outcome);
    result.signatures = symbols_in_ptx(unit, client::read_output(run.scratch / "opkiln_unit.ptx"));
    finish_image(run, run.scratch / ("opkiln_unit." + kind));
  } else {
    result.messages = check_tool(run, {outcome.status, with_real_folders(outcome.output, roots)});
  }
  for (const std::string& path :
       parse_depfile(client::read_output(run.scratch / "opkiln_unit.d"), "")) {
    const std::string real =
        path.starts_with('/') ? real_path(path) : with_real_folders(path, roots);
    if (real.starts_with('/')) {
      result.readings.files.push_back(real);
    }
  }
  return result;
}

}  // namespace opkiln::daemon
