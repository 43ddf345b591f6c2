#include "base/process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <thread>

#include "base/file_stamps.hpp"

namespace opkiln::inline base {
namespace {

constexpr size_t k_most_shown_bytes = size_t{64} << 10;
constexpr size_t k_most_kept_bytes = size_t{4} << 20;
constexpr size_t k_most_printed_bytes = size_t{64} << 20;
constexpr int k_tenths_to_end_gracefully = 200;

constexpr std::string_view k_killed =
    "was killed, most likely for lack of memory. Free some or lower MAX_JOBS, and try again.";

std::vector<char*> null_terminated(const Words& words) {
  std::vector<char*> pointers;
  for (const std::string& word : words) {
    if (word.find('\0') != std::string::npos) {
      fail("'{}' is followed by a NUL character, which no program can be given. Remove it.",
           word.c_str());
    }
    pointers.push_back(const_cast<char*>(word.c_str()));
  }
  pointers.push_back(nullptr);
  return pointers;
}

Words assignments(const Environment& environment) {
  return transformed(environment, [](auto& entry) { return entry.first + "=" + entry.second; });
}

// Has the kernel signal this process group when the pipe's last writer closes. Unlike
// PR_SET_PDEATHSIG, that also reaches the cc1plus under a g++ when we are killed outright.
void die_with_pipe(int reader, int ending_signal) {
  fcntl(reader, F_SETFD, 0);
  fcntl(reader, F_SETOWN, -getpid());
  fcntl(reader, F_SETSIG, ending_signal);
  fcntl(reader, F_SETFL, O_ASYNC);
}

// A process group, which ends with this object.
class Child {
 public:
  Child(const std::string& program, const Command& command)
      : m_ends_gracefully(command.ends_gracefully) {
    const Words variables = assignments(command.environment);
    const auto arguments = null_terminated(command.arguments);
    const auto environment = null_terminated(variables);
    Pipe start_error;
    m_id = fork();
    if (m_id == 0) {
      if (prepare(command)) {
        execve(program.c_str(), arguments.data(), environment.data());
      }
      const int error = errno;
      _exit(write(start_error.writer.get(), &error, sizeof error) > 0 ? 127 : 126);
    }
    int error = m_id < 0 ? errno : 0;
    m_output.writer = {};
    start_error.writer = {};
    if (m_id < 0 || TEMP_FAILURE_RETRY(read(start_error.reader.get(), &error, sizeof error)) > 0) {
      end();
      fail_to_start(program, error);
    }
  }
  Child(const Child&) = delete;
  ~Child() { end(); }

  int output() const { return m_output.reader.get(); }

  // Leaves the child a zombie, so that its id cannot go to another group before end() signals it.
  bool has_exited() const {
    siginfo_t info{};
    return waitid(P_PID, m_id, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
  }

  int end() {
    int status = 0;
    if (m_id > 0) {
      if (m_ends_gracefully && !has_exited()) {
        kill(m_id, SIGTERM);
        for (int tenths = 0; tenths < k_tenths_to_end_gracefully && !has_exited(); ++tenths) {
          std::this_thread::sleep_for(std::chrono::milliseconds(100));
        }
      }
      kill(-m_id, SIGKILL);
      TEMP_FAILURE_RETRY(waitpid(m_id, &status, 0));
      m_id = 0;
    }
    return status;
  }

 private:
  // Runs between fork and exec, so it makes system calls only.
  bool prepare(const Command& command) const {
    setpgid(0, 0);
    die_with_pipe(m_lifeline.reader.get(), m_ends_gracefully ? SIGTERM : SIGKILL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    signal(SIGPIPE, SIG_DFL);
    if (const rlimit limit{command.address_space, command.address_space}; limit.rlim_max != 0) {
      setrlimit(RLIMIT_AS, &limit);  // It fails only where a lower limit holds already.
    }
    const int input = open(command.input.c_str(), O_RDONLY | O_CLOEXEC);
    const int printed = command.printed.empty()
                            ? m_output.writer.get()
                            : open(command.printed.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    return input >= 0 && dup2(input, STDIN_FILENO) >= 0 && dup2(printed, STDOUT_FILENO) >= 0 &&
           dup2(m_output.writer.get(), STDERR_FILENO) >= 0 &&
           (command.directory.empty() || chdir(command.directory.c_str()) == 0);
  }

  bool m_ends_gracefully;
  Pipe m_output;
  Pipe m_lifeline;
  pid_t m_id = 0;
};

// Nothing at the end of the output.
std::optional<size_t> read_output(int pipe, std::string& output) {
  std::array<char, 1 << 14> block;
  const ssize_t size = read(pipe, block.data(), block.size());
  if (size > 0 && output.size() < k_most_kept_bytes) {
    output.append(block.data(), size);
  }
  return size == 0 ? std::nullopt : std::optional<size_t>(std::max<ssize_t>(size, 0));
}

std::string await_exit(const Child& child, const Command& command) {
  const std::string name = name_of(command.arguments[0]);
  const auto deadline = std::chrono::steady_clock::now() + command.timeout;
  std::string text;
  size_t printed = 0;
  // The output's end does not show the exit, nor the reverse: a helper may hold the pipe open.
  for (pollfd output{child.output(), POLLIN, 0};;) {
    const timespec pause{0, output.fd < 0 ? 200'000 : 50'000'000};
    if (ppoll(&output, 1, &pause, nullptr) > 0) {
      const auto size = read_output(output.fd, text);
      output.fd = size ? output.fd : -1;
      printed += size.value_or(0);
    } else if (child.has_exited() && poll(&output, 1, 0) <= 0) {
      return text;
    }
    if (printed > k_most_printed_bytes) {
      fail("{} printed over {} MiB and was stopped. Fix what it says first:\n{}", name,
           k_most_printed_bytes >> 20, text.substr(0, k_most_shown_bytes));
    }
    if (std::chrono::steady_clock::now() > deadline) {
      fail(
          "{} did not finish in {:g} s and was stopped. If it needs longer, raise "
          "OPKILN_COMPILE_TIMEOUT.",
          name, command.timeout.count());
    }
    if (command.checkpoint) {
      command.checkpoint();
    }
  }
}

// For failures that are the machine's and not the source's, in gcc's, clang's and libc's words.
std::string machine_fault_in(std::string_view output) {
  const auto says = [&](std::string_view words) { return contains(output, words); };
  if (says("Killed signal terminated program") || says("unable to execute command: Killed")) {
    return fmt::format("The compiler {}", k_killed);
  }
  if (says("No space left on device") || says("Disk quota exceeded")) {
    return "The disk is full. Make room, or set TMPDIR to a folder on another.";
  }
  return says("fork: Resource temporarily unavailable") ? k_raise_limits : "";
}

}  // namespace

Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    fail("cannot make a pipe: {}. Raise the limit on open files.", std::strerror(errno));
  }
  reader = Descriptor(ends[0]);
  writer = Descriptor(ends[1]);
}

Outcome run(const Command& command) {
  const std::string& name = command.arguments.at(0);
  const std::string program = find_program(name, command.environment, command.directory);
  if (program.empty()) {
    fail("cannot run {}: there is no such program. Install it, or correct PATH.", name);
  }
  Child child(program, command);
  Outcome outcome{.output = await_exit(child, command)};
  const int status = child.end();
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) {
    fail("{} {}", name_of(name), k_killed);
  }
  if (WIFSIGNALED(status)) {
    fail("{} crashed ({}). Try another compiler, or simplify the source.\n{}", name_of(name),
         strsignal(WTERMSIG(status)), outcome.output.substr(0, 4096));
  }
  outcome.status = WEXITSTATUS(status);
  return outcome;
}

int become(const Words& arguments, const Environment& environment) {
  constexpr int k_not_executable = 126;
  constexpr int k_not_found = 127;
  const Words variables = assignments(environment);
  const std::string found = find_program(arguments.at(0), environment, "");
  execvpe((found.empty()          ? arguments[0]
           : contains(found, "/") ? found
                                  : "./" + found)
              .c_str(),
          null_terminated(arguments).data(), null_terminated(variables).data());
  const int reason = errno;
  fmt::print(stderr, "opkiln: cannot run '{}': {}\n", arguments[0], std::strerror(reason));
  return reason == ENOENT ? k_not_found : k_not_executable;
}

void check_outcome(const Outcome& outcome, const std::string& action) {
  if (outcome.status != 0) {
    fail("cannot {}:\n{}{}", action, outcome.output.substr(0, k_most_shown_bytes),
         machine_fault_in(outcome.output));
  }
}

std::string program_path(const Environment& environment) {
  return variable(environment, "PATH").value_or("/usr/bin:/bin");
}

Words program_candidates(const std::string& name, const Environment& environment,
                         const std::string& directory) {
  return transformed(split(contains(name, "/") ? "." : program_path(environment), ":"),
                     [&](auto& folder) { return absolute(name, absolute(folder, directory)); });
}

std::string find_program(const std::string& name, const Environment& environment,
                         const std::string& directory) {
  for (const std::string& path : program_candidates(name, environment, directory)) {
    if (access(path.c_str(), X_OK) == 0 && file_stamp(path)) {
      return path;
    }
  }
  return "";
}

}  // namespace opkiln::inline base
