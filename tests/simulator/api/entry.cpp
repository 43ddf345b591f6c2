#include "tests/simulator/api/entry.hpp"

#include <dlfcn.h>

#include <set>

namespace simulator {
namespace {

#define NAMED(name) {CUDA_ERROR_##name, "CUDA_ERROR_" #name}

constexpr std::pair<int, std::string_view> k_error_names[] = {{CUDA_SUCCESS, "CUDA_SUCCESS"},
                                                              NAMED(INVALID_VALUE),
                                                              NAMED(OUT_OF_MEMORY),
                                                              NAMED(NOT_INITIALIZED),
                                                              NAMED(NO_DEVICE),
                                                              NAMED(INVALID_DEVICE),
                                                              NAMED(INVALID_IMAGE),
                                                              NAMED(INVALID_CONTEXT),
                                                              NAMED(NO_BINARY_FOR_GPU),
                                                              NAMED(INVALID_PTX),
                                                              NAMED(UNSUPPORTED_PTX_VERSION),
                                                              NAMED(OPERATING_SYSTEM),
                                                              NAMED(INVALID_HANDLE),
                                                              NAMED(ILLEGAL_STATE),
                                                              NAMED(NOT_FOUND),
                                                              NAMED(NOT_READY),
                                                              NAMED(ILLEGAL_ADDRESS),
                                                              NAMED(LAUNCH_OUT_OF_RESOURCES),
                                                              NAMED(ASSERT),
                                                              NAMED(HOST_MEMORY_ALREADY_REGISTERED),
                                                              NAMED(ILLEGAL_INSTRUCTION),
                                                              NAMED(MISALIGNED_ADDRESS),
                                                              NAMED(INVALID_PC),
                                                              NAMED(LAUNCH_FAILED),
                                                              NAMED(COOPERATIVE_LAUNCH_TOO_LARGE),
                                                              NAMED(NOT_SUPPORTED),
                                                              NAMED(STREAM_CAPTURE_UNSUPPORTED),
                                                              NAMED(STREAM_CAPTURE_INVALIDATED),
                                                              NAMED(STREAM_CAPTURE_MERGE),
                                                              NAMED(STREAM_CAPTURE_UNMATCHED),
                                                              NAMED(STREAM_CAPTURE_UNJOINED),
                                                              NAMED(STREAM_CAPTURE_ISOLATION),
                                                              NAMED(STREAM_CAPTURE_IMPLICIT),
                                                              NAMED(CAPTURED_EVENT),
                                                              NAMED(STREAM_CAPTURE_WRONG_THREAD),
                                                              NAMED(INVALID_CLUSTER_SIZE),
                                                              NAMED(UNKNOWN)};

#undef NAMED

using Failures = std::map<std::string, CUresult, std::less<>>;

Failures parse_failures(std::string_view plan) {
  Failures failures;
  for (const std::string& entry : comma_separated(plan)) {
    const std::size_t equals = entry.find('=');
    CUresult& result = failures[entry.substr(0, equals)] = CUDA_ERROR_UNKNOWN;
    for (const auto& [code, name] : k_error_names) {
      result = name == "CUDA_ERROR_" + entry.substr(equals + 1) ? CUresult(code) : result;
    }
  }
  return failures;
}

Failures& planned_failures() {
  static auto& failures = *new Failures(parse_failures(setting("SIMULATOR_FAIL")));
  return failures;
}

// Callers may keep the texts, so none is freed.
std::map<int, const char*>& reasons() {
  static auto& by_code = *new std::map<int, const char*>();
  return by_code;
}

void keep_reason(int code, const char* reason) {
  static auto& texts = *new std::set<std::string>();
  reasons()[code] = texts.emplace(reason).first->c_str();
}

void note_context() {
  const std::vector<Context*>& stack = Machine::context_stack();
  call_log().note_json("context", stack.empty() ? "null" : std::to_string(stack.back()->gpu.index));
  call_log().note_json("green", !stack.empty() && stack.back()->is_green ? "true" : "false");
}

}  // namespace

CUresult driver_call(const char* function, Body body) {
  if (is_forked_after_initialising()) {
    return CUDA_ERROR_NOT_INITIALIZED;
  }
  const std::lock_guard lock(machine_lock());
  CUresult result = CUDA_SUCCESS;
  if (call_log().is_open()) {
    note_context();
  }
  try {
    if (const auto planned = planned_failures().find(function);
        planned != planned_failures().end()) {
      fail(planned->second, "as the test has planned");
    }
    body();
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    result = ours != nullptr ? ours->code : CUDA_ERROR_UNKNOWN;
    keep_reason(result, error.what());
    call_log().note("error", error.what());
  }
  call_log().finish_line(function);
  return result;
}

cudaError_t runtime_query(const char* function, Body body) {
  // The two number their errors alike.
  const auto result = static_cast<cudaError_t>(driver_call(function, [&] {
    initialise_machine();
    body();
  }));
  if (result != cudaSuccess && result != cudaErrorNotReady) {
    last_runtime_error() = result;
  }
  return result;
}

cudaError_t runtime_call(const char* function, Body body) {
  return runtime_query(function, [&] {
    if (Machine::context_stack().empty()) {
      Machine::context_stack().push_back(&machine().primary_context(0));
      Machine::context().is_retained = true;
    }
    body();
  });
}

CUresult refuse_driver_call(const char* function) {
  return driver_call(function,
                     [&] { fail(CUDA_ERROR_NOT_SUPPORTED, "the simulator has no {}", function); });
}

cudaError_t refuse_runtime_call(const char* function) {
  return last_runtime_error() = static_cast<cudaError_t>(refuse_driver_call(function));
}

cudaError_t& last_runtime_error() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

const char* error_name(int code) {
  for (const auto& [known, name] : k_error_names) {
    if (known == code) {
      return name.data();
    }
  }
  return nullptr;
}

const char* error_reason(int code) {
  if (is_forked_after_initialising()) {
    return "the process was forked after CUDA was initialised";
  }
  const std::lock_guard lock(machine_lock());
  return reasons().contains(code) ? reasons()[code] : "no error";
}

void plan_failures(std::string_view plan) { planned_failures() = parse_failures(plan); }

void* own_function(const std::string& name) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&own_function), &self);
  static void* const library = dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  return dlsym(library, name.c_str());
}

bool replaces_runtime() { return setting("LD_PRELOAD").find("libcuda.so.1") != std::string::npos; }

void require_ready(bool is_done) { require(is_done, CUDA_ERROR_NOT_READY, "device not ready"); }

}  // namespace simulator
