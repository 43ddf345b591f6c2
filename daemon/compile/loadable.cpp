#include "daemon/compile/loadable.hpp"

#include "base/elf.hpp"
#include "base/file_stamps.hpp"
#include "client/protocol/limits.hpp"
#include "daemon/toolchain/libraries.hpp"

namespace opkiln::daemon {
namespace {

Words usual_library_dirs(const client::Caller& caller) {
  return split(variable(caller.environment, "LD_LIBRARY_PATH").value_or(""), ":") +
         Words{caller.python_prefix + "/lib",
               "/usr/lib/" + caller.cpu.architecture + "-linux-gnu",
               "/usr/lib64",
               "/usr/lib",
               "/lib/" + caller.cpu.architecture + "-linux-gnu",
               "/lib64"};
}

// torch loads its own libraries and NVIDIA's before any extension.
Words hinted_dirs(const Words& hints) {
  Words folders;
  for (const std::string& piece : split(join(hints, ","), ",=:")) {
    const std::string path = piece.substr(std::min(piece.find('/'), piece.size()));
    append(folders, path.empty() ? Words{} : Words{path, parent_of(path), path + "/lib"});
    for (const std::string& wheel : paths_in(path.ends_with("/torch") ? path + "/../nvidia" : "")) {
      folders.push_back(wheel + "/lib");
    }
  }
  return folders;
}

// The one that the caller has loaded, or else the one that it would.
std::string cxx_runtime_of(const client::Caller& caller) {
  return caller.cxx_runtime.empty() ? find_library(":libstdc++.so.6", usual_library_dirs(caller))
                                    : caller.cxx_runtime;
}

}  // namespace

std::string missing_library(const client::Caller& caller, const Words& libraries,
                            const LibraryHints& hints) {
  const Words given = hints ? hints() : Words{};
  if (contains(join(given, " "), "ORIGIN")) {
    return "";
  }
  const Words folders = hinted_dirs(given) + usual_library_dirs(caller);
  for (const std::string& name : libraries) {
    // The driver is on the GPU nodes, which this machine need not be one of.
    const bool is_drivers = name.starts_with("libcuda.so") || name.starts_with("libnvidia-");
    if (!contains(name, " ") && !is_drivers && !is_on_library_path(name, folders)) {
      return fmt::format("needs {}, which is not on the library path", name);
    }
  }
  return "";
}

std::string unmet_cxx_version(const client::Caller& caller, const Words& libraries) {
  static FileMemo<Words> memo;
  const auto version_in = [](const std::string& library) {
    return rest_of_line(library, "libstdc++.so.6 ");
  };
  const bool needs_any =
      std::ranges::any_of(libraries, [&](auto& it) { return !version_in(it).empty(); });
  const std::string runtime = needs_any ? cxx_runtime_of(caller) : "";
  if (!file_stamp(runtime)) {
    return "";
  }
  const Words defined =
      memo.of_files({runtime}, [&] { return versions_defined_by(client::read_output(runtime)); });
  for (const std::string& library : libraries) {
    if (const std::string version = version_in(library);
        !version.empty() && std::ranges::count(defined, version) == 0) {
      return fmt::format("needs {}, which {} lacks", version, runtime);
    }
  }
  return "";
}

}  // namespace opkiln::daemon
