// The stand-in for libcuda.so.1. It forwards each call to a simulator process, which reads and
// writes the caller's memory through it. simulator/caller.py is the other end.
#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string_view>

namespace {

using Word = std::uint64_t;

struct Call {
  char name[48];
  Word thread;
  Word arguments[11];
};

struct Command {
  enum : Word { finish, read, read_text, write, write_text } kind;
  char* address;
  Word value;  // The call's result, or a size.
};

std::mutex g_mutex;
int g_socket = -1;
pid_t g_owner = 0;
bool g_initialised = false;

void require(bool condition, const char* what) {
  if (!condition) {
    std::perror(what);
    std::abort();
  }
}

template <class Transfer>
void transfer_all(Word size, const Transfer& transfer) {
  for (Word done = 0; done < size;) {
    const ssize_t count = TEMP_FAILURE_RETRY(transfer(done));
    require(count > 0, "test driver: bad pointer, or the simulator has died");
    done += count;
  }
}

void send_all(const void* data, Word size) {
  transfer_all(size, [&](Word done) {
    return send(g_socket, static_cast<const char*>(data) + done, size - done, MSG_NOSIGNAL);
  });
}

void receive_all(void* data, Word size) {
  transfer_all(size, [&](Word done) {
    return recv(g_socket, static_cast<char*>(data) + done, size - done, 0);
  });
}

// The simulator ends when its socket closes.
void start_simulator() {
  int ends[2];
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0, "socketpair");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  const char* const origin = g_initialised ? "forked" : "new";
  const char* const words[] = {PYTHON,        "-ES",  SIMULATOR, BUILD_FOLDER,
                               SHIM_COMPILER, origin, nullptr};
  errno = posix_spawn(nullptr, PYTHON, &actions, nullptr, const_cast<char**>(words), environ);
  require(errno == 0, PYTHON);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  g_socket = ends[0];
  g_owner = getpid();
}

void obey(const Command& command) {
  if (command.kind == Command::read) {
    send_all(command.address, command.value);
  } else if (command.kind == Command::read_text) {
    const Word size = std::strlen(command.address);
    send_all(&size, sizeof size);
    send_all(command.address, size);
  } else if (command.kind == Command::write) {
    receive_all(command.address, command.value);
  } else {
    // Never freed, since the driver's strings stay valid.
    void* text = std::calloc(command.value + 1, 1);
    receive_all(text, command.value);
    std::memcpy(command.address, &text, sizeof text);
  }
}

int forward(const Call& call) {
  const std::lock_guard lock(g_mutex);
  if (g_owner != getpid()) {
    start_simulator();
  }
  g_initialised |= std::string_view(call.name) == "cuInit";
  send_all(&call, sizeof call);
  while (true) {
    Command command{};
    receive_all(&command, sizeof command);
    if (command.kind == Command::finish) {
      return static_cast<int>(command.value);
    }
    obey(command);
  }
}

}  // namespace

// Every driver function takes at most 11 integers and pointers. The simulator ignores the rest.
#define DEFINE(function, name)                                                                 \
  int function(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, \
               Word k) {                                                                       \
    return forward({name, static_cast<Word>(gettid()), {a, b, c, d, e, f, g, h, i, j, k}});    \
  }
#define EXPORT extern "C" __attribute__((visibility("default")))
#define ENTRY(name) EXPORT DEFINE(name, #name)

// dlsym finds this one only in a driver of at least that version.
#define ENTRY_SINCE(version, name)                                         \
  static DEFINE(name##_body, #name) extern "C" auto* name##_resolve() {    \
    const char* chosen = std::getenv("TEST_DRIVER_VERSION");               \
    return chosen && std::atoi(chosen) < version ? nullptr : &name##_body; \
  }                                                                        \
  EXPORT __attribute__((ifunc(#name "_resolve"))) decltype(name##_body) name;

ENTRY(cuInit)
ENTRY(cuDriverGetVersion)
ENTRY(cuGetErrorName)
ENTRY(cuGetErrorString)
ENTRY(cuDeviceGetCount)
ENTRY(cuDeviceGet)
ENTRY(cuDeviceGetName)
ENTRY(cuDeviceGetAttribute)
ENTRY(cuDevicePrimaryCtxRetain)
ENTRY(cuCtxGetCurrent)
ENTRY(cuCtxGetDevice)
ENTRY(cuCtxPushCurrent_v2)
ENTRY(cuCtxPopCurrent_v2)
ENTRY(cuCtxSynchronize)
ENTRY_SINCE(12040, cuGreenCtxCreate)
ENTRY_SINCE(12040, cuCtxFromGreenCtx)
ENTRY_SINCE(12040, cuStreamGetGreenCtx)
ENTRY(cuModuleLoadData)
ENTRY(cuModuleGetFunction)
ENTRY(cuFuncGetAttribute)
ENTRY(cuFuncSetAttribute)
ENTRY(cuModuleGetGlobal_v2)
ENTRY(cuOccupancyMaxActiveBlocksPerMultiprocessor)
ENTRY(cuLaunchKernel)
ENTRY(cuLaunchCooperativeKernel)
ENTRY_SINCE(11080, cuLaunchKernelEx)
ENTRY(cuMemAlloc_v2)
ENTRY(cuMemFree_v2)
ENTRY_SINCE(11020, cuMemAllocAsync)
ENTRY_SINCE(11020, cuMemFreeAsync)
ENTRY(cuMemcpyHtoD_v2)
ENTRY(cuMemcpyDtoH_v2)
ENTRY(cuStreamCreate)
ENTRY(cuStreamSynchronize)
ENTRY(cuStreamIsCapturing)
ENTRY(cuStreamBeginCapture_v2)
ENTRY(cuStreamEndCapture)
ENTRY(cuGraphLaunch)
ENTRY(testDriverControl)

// The CUDA runtime, and so PyTorch, finds functions this way and opkiln does not. They see no GPU.
EXPORT int cuGetProcAddress(const char* /*name*/, int (**function)()) {
  constexpr int k_no_device = 100;
  *function = [] { return k_no_device; };
  return 0;
}

EXPORT int cuGetProcAddress_v2(const char* name, int (**function)()) {
  return cuGetProcAddress(name, function);
}
