// Linked into a library whose files are deferred, by that library's own compiler. It loads a file
// at the first call of one of its functions. docs/contributing/formats.md describes the folder.
//
// It holds no lock while it waits and starts no thread, so a process may fork at any time. It makes
// no call to CUDA, so a first call may come during the capture of a graph.
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

// trampoline.inc lays these out.
struct DeferredFile {
  void* code;
  const char* name;
};

struct Slot {
  void* target;
  const char* symbol;
  DeferredFile* file;
};

extern "C" {
__attribute__((visibility("hidden"))) extern const char opkiln_lazy_folder[];
__attribute__((visibility("hidden"))) void* opkiln_lazy_resolve(Slot* slot);
}

namespace {

constexpr int k_poll_ms = 100;

// Never freed, since a call may come while the process exits. Empty if it is gone.
const std::string* folder = nullptr;

[[noreturn]] void fail(const std::string& cause) { throw std::runtime_error("opkiln: " + cause); }

struct Descriptor {
  explicit Descriptor(int opened) : number(opened) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number); }

  int number;
};

template <class Function>
Function* in_process(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// What a signal handler has raised cannot pass through the caller's C++, whose binding will raise a
// RuntimeError. So a trace function puts it in that error's place, before any `except` is tried.
class Interruption {
 public:
  // Takes the present exception. Only the main thread runs handlers, and it holds the GIL.
  static void raise_in_caller() {
    if (m_raised[0] != nullptr) {
      in_process<void()>("PyErr_Clear")();
      return;
    }
    in_process<void(void**, void**, void**)>("PyErr_Fetch")(m_raised, m_raised + 1, m_raised + 2);
    m_earlier_tracer = call_sys("gettrace", nullptr);
    in_process<void(decltype(&trace), void*)>("PyEval_SetTrace")(trace, nullptr);
  }

 private:
  static constexpr int k_exception_event = 1;

  static void* call_sys(const char* name, void* argument) {
    void* function = in_process<void*(const char*)>("PySys_GetObject")(name);
    return in_process<void*(void*, ...)>("PyObject_CallFunctionObjArgs")(function, argument,
                                                                         nullptr);
  }

  static int trace(void*, void* frame, int event, void*) {
    const auto release = in_process<void(void*)>("Py_DecRef");
    release(call_sys("settrace", m_earlier_tracer));
    release(m_earlier_tracer);
    in_process<void(void*, void*, void*)>("PyErr_Restore")(m_raised[0], m_raised[1], m_raised[2]);
    m_raised[0] = nullptr;
    if (event == k_exception_event) {  // Python has added the frame only to the other error.
      in_process<int(void*)>("PyTraceBack_Here")(frame);
    }
    return -1;
  }

  static void* m_raised[3];
  static void* m_earlier_tracer;
};

void* Interruption::m_raised[3];
void* Interruption::m_earlier_tracer;

// Python's other threads run on during a wait, and its signal handlers do.
class Interpreter {
 public:
  Interpreter() {
    auto* current = in_process<void*()>("PyThreadState_GetUnchecked");
    current = current != nullptr ? current : in_process<void*()>("_PyThreadState_UncheckedGet");
    if (current != nullptr && in_process<int()>("Py_IsInitialized")() != 0) {
      m_thread = in_process<void*()>("PyGILState_GetThisThreadState")();
      m_had_gil = m_thread != nullptr && m_thread == current();
    }
    give_gil(m_had_gil);
  }

  // No destructor may do this, since Python ends a thread that asks for the GIL during its exit.
  void resume() const { take_gil(m_had_gil); }

  bool is_interrupted() const {
    if (m_thread == nullptr || in_process<int()>("Py_IsInitialized")() == 0) {
      return false;
    }
    take_gil(true);
    const bool has_raised = in_process<int()>("PyErr_CheckSignals")() != 0;
    if (has_raised) {
      Interruption::raise_in_caller();
    }
    give_gil(true);
    return has_raised;
  }

 private:
  void take_gil(bool is_wanted) const {
    if (is_wanted) {
      in_process<void(void*)>("PyEval_RestoreThread")(m_thread);
    }
  }

  static void give_gil(bool is_held) {
    if (is_held) {
      in_process<void*()>("PyEval_SaveThread")();
    }
  }

  void* m_thread = nullptr;
  bool m_had_gil = false;
};

// It is beside the library, or in a folder above it.
std::string find_folder() {
  Dl_info library{};
  dladdr(static_cast<const void*>(&folder), &library);
  std::string path = library.dli_fname;
  char directory[4096] = "";
  if (path[0] != '/' && getcwd(directory, sizeof directory) != nullptr) {
    path = directory + ("/" + path);
  }
  for (size_t slash = 0; (slash = path.rfind('/')) != std::string::npos;) {
    path.erase(slash);
    std::string candidate = path + "/" + opkiln_lazy_folder;
    if (access(candidate.c_str(), F_OK) == 0) {
      return candidate;
    }
  }
  return "";
}

std::string builder_command() {
  const Descriptor file(open((*folder + "/command").c_str(), O_RDONLY | O_CLOEXEC));
  std::string words;
  char piece[1024];
  for (ssize_t size = 0; (size = TEMP_FAILURE_RETRY(read(file.number, piece, sizeof piece))) > 0;) {
    words.append(piece, size);
  }
  if (words.empty()) {
    fail(std::string(opkiln_lazy_folder) +
         " is gone, so its package was removed or replaced after it was imported. Start this "
         "program again.");
  }
  return words;
}

// `input` becomes its stdin, unless it is negative.
pid_t start_builder(const char* action, const char* file, int input) {
  std::string words = builder_command();
  words += action + ('\0' + *folder) + '\0' + file + '\0';
  std::vector<char*> arguments;
  for (size_t start = 0; start < words.size(); start = words.find('\0', start) + 1) {
    arguments.push_back(&words[start]);
  }
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (input >= 0) {
    posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  }
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    fail(std::string("cannot start ") + arguments[0] + ", which builds the files of " + *folder +
         ": " + std::strerror(error) + ". Install that package again.");
  }
  return child;
}

// The builder of one file. It answers with "+" and where the file is, or with "-" and an error, and
// then a NUL. It ends, and removes what it made only for us, when we hang up.
class Builder {
 public:
  Builder(const char* file, const int (&ends)[2]) : m_socket(ends[0]) {
    const Descriptor theirs(ends[1]);
    m_process = start_builder("call", file, theirs.number);
  }
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  ~Builder() {
    shutdown(m_socket.number, SHUT_RDWR);  // A fork may have a copy of it.
    TEMP_FAILURE_RETRY(waitpid(m_process, nullptr, 0));
  }

  std::string await_answer() const {
    const Interpreter python;
    std::string answer = read_answer(python);
    python.resume();
    return answer;
  }

 private:
  std::string read_answer(const Interpreter& python) const {
    std::string answer;
    char piece[4096];
    bool has_ended = false;
    while (answer.empty() || answer.back() != '\0') {
      pollfd waited{m_socket.number, POLLIN, 0};
      poll(&waited, 1, k_poll_ms);
      if (python.is_interrupted()) {
        return "-the build of a deferred file was interrupted. The next call tries it again.";
      }
      const ssize_t size = recv(m_socket.number, piece, sizeof piece, MSG_DONTWAIT);
      if (size > 0) {
        answer.append(piece, size);
      } else if (size == 0 || has_ended) {
        return "-the builder of " + *folder +
               " has ended with no answer. The next call tries it again. If opkiln was moved or "
               "removed, install that package again.";
      } else {
        siginfo_t ending{};
        has_ended = waitid(P_PID, m_process, &ending, WEXITED | WNOHANG | WNOWAIT) != 0 ||
                    ending.si_pid != 0;
      }
    }
    answer.pop_back();
    return answer;
  }

  Descriptor m_socket;
  pid_t m_process = 0;
};

// STEM.so has no code. It names this library and then STEM.code.so, so the file binds to this
// library's copy of an inline function's static variables, as it would after an ordinary link.
void* open_code(const std::string& stem, const Slot& slot) {
  void* scope = dlopen((stem + ".so").c_str(), RTLD_NOW);
  void* code = scope != nullptr ? dlopen((stem + ".code.so").c_str(), RTLD_NOW) : nullptr;
  if (code == nullptr) {
    fail(std::string("cannot load a deferred file: ") + dlerror() +
         ". Run `opkiln install` for its package without --lazy.");
  }
  Dl_info ours{};
  Dl_info named{};
  dladdr(&slot, &ours);
  dladdr(dlsym(scope, slot.symbol), &named);
  if (named.dli_fbase != ours.dli_fbase) {
    fail(std::string("another library of this process has the soname of ") + ours.dli_fname +
         ". Run `opkiln install` for its package without --lazy.");
  }
  return code;
}

void* load_file(const Slot& slot) {
  const char* name = slot.file->name;
  const std::string stem = *folder + "/built/" + name;
  if (std::getenv("OPKILN_RECORD") == nullptr && access((stem + ".so").c_str(), R_OK) == 0) {
    return open_code(stem, slot);
  }
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    fail(std::string("cannot make a socket: ") + std::strerror(errno) +
         ". Raise the limit on open files.");
  }
  const Builder builder(name, ends);
  const std::string answer = builder.await_answer();
  if (answer[0] != '+') {
    fail(answer.substr(1));
  }
  return open_code(answer.substr(1), slot);
}

// After a reboot, or once the job that ran it has ended.
void resume_background_build() {
  const Descriptor lock(open((*folder + "/built/background").c_str(), O_RDWR | O_CLOEXEC));
  if (flock(lock.number, LOCK_EX | LOCK_NB) == 0) {
    flock(lock.number, LOCK_UN);
    const pid_t detaching = start_builder("resume", "", -1);
    TEMP_FAILURE_RETRY(waitpid(detaching, nullptr, 0));
  }
}

// Before the library's own initialisers, which may make a first call.
__attribute__((constructor(101))) void start_using_folder() {
  folder = new std::string(find_folder());
  if (folder->empty()) {
    return;
  }
  // The lock lasts as long as this process, and keeps the built files when the package is finished.
  flock(open((*folder + "/built/users").c_str(), O_RDONLY | O_CLOEXEC), LOCK_SH | LOCK_NB);
  try {
    resume_background_build();
  } catch (const std::runtime_error&) {
    // A first call reports it.
  }
}

}  // namespace

// Threads that get here together each start a builder, and those agree on one compile.
void* opkiln_lazy_resolve(Slot* slot) {
  void* code = __atomic_load_n(&slot->file->code, __ATOMIC_ACQUIRE);
  if (code == nullptr) {
    void* loaded = load_file(*slot);
    if (__atomic_compare_exchange_n(&slot->file->code, &code, loaded, false, __ATOMIC_ACQ_REL,
                                    __ATOMIC_ACQUIRE)) {
      code = loaded;
    }
  }
  // The builder has checked that it is there. Else this would find the stub.
  void* function = dlsym(code, slot->symbol);
  __atomic_store_n(&slot->target, function, __ATOMIC_RELEASE);
  return function;
}
