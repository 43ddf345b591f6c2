// Opens one NVRTC and does one thing with it. Two NVRTCs cannot share a process, and the old ones
// find their own builtins library only through the library path that the process started with.
//
//   opkiln-nvrtc describe LIBRARY
//     Prints the version (12040), then each compute capability that it builds for.
//   opkiln-nvrtc compile LIBRARY BUILTINS SOURCE OUTPUT [ADDRESS...] -- [OPTION...]
//     Writes a cubin if OUTPUT ends in .cubin, else PTX, and the symbol of each address, a line
//     each, to OUTPUT.symbols. Prints the compiler's log.
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace {

using Arguments = std::span<const char* const>;
using Program = void*;

constexpr int k_compilation_error = 6;

void* open_library(const char* path) {
  void* library = dlopen(path, RTLD_LAZY);
  if (library == nullptr) {
    throw std::runtime_error(dlerror());
  }
  return library;
}

class Nvrtc {
 public:
  explicit Nvrtc(const char* path) : m_library(open_library(path)) {}

  bool has(const char* name) const { return dlsym(m_library, name) != nullptr; }

  template <class Result = int, class... Values>
  Result call(const char* name, Values... values) const {
    void* function = dlsym(m_library, name);
    if (function == nullptr) {
      throw std::runtime_error(dlerror());
    }
    return reinterpret_cast<Result (*)(Values...)>(function)(values...);
  }

  template <class... Values>
  void check(const char* name, Values... values) const {
    if (const int status = call(name, values...); status != 0) {
      throw std::runtime_error(std::string(name) + ": " +
                               call<const char*>("nvrtcGetErrorString", status));
    }
  }

  Program create(const char* text, const char* name) const {
    Program program = nullptr;
    check("nvrtcCreateProgram", &program, text, name, 0, nullptr, nullptr);
    return program;
  }

  int compile(Program program, Arguments options) const {
    return call("nvrtcCompileProgram", program, static_cast<int>(options.size()), options.data());
  }

  // `what` is "CUBIN", "PTX" or "ProgramLog".
  std::string fetch(Program program, const std::string& what) const {
    std::size_t size = 0;
    check(("nvrtcGet" + what + "Size").c_str(), program, &size);
    std::string bytes(size, '\0');
    check(("nvrtcGet" + what).c_str(), program, bytes.data());
    return bytes;
  }

 private:
  void* m_library;
};

// Before 11.2 the only way to know is to try. A missing header ends a good try early.
std::vector<int> capabilities_by_trial(const Nvrtc& nvrtc) {
  std::vector<int> capabilities;
  for (const int capability : {30, 32, 35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86}) {
    const std::string target = "-arch=compute_" + std::to_string(capability);
    const char* const options[] = {target.c_str()};
    if (nvrtc.compile(nvrtc.create("#include <absent>\n", "trial.cu"), options) ==
        k_compilation_error) {
      capabilities.push_back(capability);
    }
  }
  return capabilities;
}

std::vector<int> supported_capabilities(const Nvrtc& nvrtc) {
  if (!nvrtc.has("nvrtcGetSupportedArchs")) {
    return capabilities_by_trial(nvrtc);
  }
  int count = 0;
  nvrtc.check("nvrtcGetNumSupportedArchs", &count);
  std::vector<int> capabilities(count);
  nvrtc.check("nvrtcGetSupportedArchs", capabilities.data());
  return capabilities;
}

int describe(const char* library) {
  const Nvrtc nvrtc(library);
  int major = 0;
  int minor = 0;
  nvrtc.check("nvrtcVersion", &major, &minor);
  std::printf("%d", major * 1000 + minor * 10);
  for (const int capability : supported_capabilities(nvrtc)) {
    std::printf(" %d", capability);
  }
  return 0;
}

void write(const std::string& path, const std::string& bytes) {
  if (!(std::ofstream(path, std::ios::binary) << bytes << std::flush)) {
    throw std::runtime_error("cannot write " + path + ". Is the disk of TMPDIR full?");
  }
}

int compile(const Nvrtc& nvrtc, const char* source, const std::string& output, Arguments kernels,
            Arguments options) {
  std::ifstream file(source, std::ios::binary);
  if (!file) {
    throw std::runtime_error(std::string("cannot read ") + source);
  }
  const std::string text(std::istreambuf_iterator<char>(file), {});
  Program program = nvrtc.create(text.c_str(), source);
  for (const char* kernel : kernels) {
    nvrtc.check("nvrtcAddNameExpression", program, kernel);
  }
  const int status = nvrtc.compile(program, options);
  const std::string log = nvrtc.fetch(program, "ProgramLog").c_str();
  std::fputs(log.c_str(), stdout);
  if (status != 0) {
    std::puts(log.empty() ? nvrtc.call<const char*>("nvrtcGetErrorString", status) : "");
    return 1;
  }

  std::string symbols;
  for (const char* kernel : kernels) {
    const char* symbol = nullptr;
    nvrtc.check("nvrtcGetLoweredName", program, kernel, &symbol);
    symbols.append(symbol).push_back('\n');
  }
  write(output, nvrtc.fetch(program, output.ends_with(".cubin") ? "CUBIN" : "PTX"));
  write(output + ".symbols", symbols);
  return 0;
}

int run(Arguments words) {
  if (words.size() == 3 && std::string_view(words[1]) == "describe") {
    return describe(words[2]);
  }
  const auto dashes = std::ranges::find(words, std::string_view("--"));
  if (dashes == words.end() || dashes - words.begin() < 6 ||
      std::string_view(words[1]) != "compile") {
    throw std::runtime_error("opkiln-nvrtc is a part of opkiln, and is not run by hand");
  }
  // Some wheels rename this file. Once it is loaded, NVRTC finds it by its soname.
  open_library(words[3]);
  return compile(Nvrtc(words[2]), words[4], words[5], {words.begin() + 6, dashes},
                 {dashes + 1, words.end()});
}

}  // namespace

int main(int argc, char** argv) {
  int status = 1;
  try {
    status = run({argv, argv + argc});
  } catch (const std::exception& error) {
    std::puts(error.what());
  }
  // Tearing NVRTC down is slow, and gains nothing.
  std::fflush(stdout);
  std::_Exit(status);
}
