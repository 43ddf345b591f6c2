// torch finds site/simulated_torch on Python's path, which many a caller replaces.
#include <cstdlib>

#include "tests/simulator/api/entry.hpp"

namespace simulator {
namespace {

[[gnu::constructor]] void put_plug_in_on_python_path() {
  const std::string site = setting("SIMULATOR_SITE");
  const std::string path = setting("PYTHONPATH");
  if (replaces_runtime() && path.find(site) == path.npos) {
    setenv("PYTHONPATH", (path.empty() ? site : path + ":" + site).c_str(), 1);
  }
}

}  // namespace
}  // namespace simulator
