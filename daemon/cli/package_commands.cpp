// `cc`, and the help of the commands for packages. The launcher is a program apart.
#include "client/protocol/installation.hpp"
#include "daemon/cli/commands.hpp"

namespace opkiln::daemon {
namespace {

int launch_compiler(const Invocation& invocation) {
  if (invocation.all("COMMAND").empty()) {
    throw UsageError("name a compiler, as in: opkiln cc g++ -c main.cpp");
  }
  return become(Words{client::installation().launcher()} + invocation.all("COMMAND"),
                client::current_environment());
}

}  // namespace

std::vector<Subcommand> package_commands() {
  const Option arch{
      "--arch", Option::value,
      "The GPUs, as in \"8.0;9.0\"; by default TORCH_CUDA_ARCH_LIST's, or those here"};
  const Option python{"--python", Option::value, "The environment; by default the active one"};
  const Option arguments{"ARGS", Option::rest, "What `pip install` or `uv pip install` takes"};
  return {
      {"install",
       "Install packages as pip does, with wheels that fit this environment's torch and GPUs",
       "opkiln install causal-conv1d\nopkiln install -r requirements.txt --arch 9.0\n"
       "opkiln install --lazy flash-attn",
       {arch,
        python,
        {"--lazy", Option::flag,
         "Return once it imports, and build CUDA files at their first call or in the background"},
        arguments},
       leave_to_python},
      {"wheel",
       "Write the wheels that `install` would build or take from a cache",
       "opkiln wheel -r requirements.txt --arch \"8.0;9.0\" -w wheels",
       {arch,
        python,
        {"--wheel-dir", Option::value, "Or -w. Where they go; by default the current folder"},
        arguments},
       leave_to_python},
      {"repair",
       "Get packages again that were built for another torch, CUDA or GPU",
       "opkiln repair\nopkiln repair flash-attn",
       {arch, python, {"PACKAGE", Option::values, "By default, all that `doctor` finds broken"}},
       leave_to_python},
      {"cc",
       "Run a compiler through the cache",
       "opkiln cc g++ -O2 -c main.cpp\nopkiln cc nvcc -arch=sm_90 -c kernels.cu",
       {{"COMMAND", Option::rest, "nvcc or a C or C++ compiler, and its arguments"}},
       launch_compiler},
  };
}

}  // namespace opkiln::daemon
