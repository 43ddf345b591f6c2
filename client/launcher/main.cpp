// The launcher, which stands in for a compiler. It runs as `opkiln-cc COMPILER ARGS...`, or by one
// of the links that launchers.hpp describes. Whatever the daemon cannot do, the compiler does.
#include <fcntl.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <filesystem>
#include <thread>

#include "base/file.hpp"
#include "client/protocol/control.hpp"
#include "client/protocol/jits.hpp"
#include "client/protocol/launchers.hpp"
#include "client/protocol/requests.hpp"
#include "client/protocol/settings.hpp"

namespace opkiln::client {
namespace {

namespace fs = std::filesystem;

// The compiler's name as the build gave it, and its arguments.
Words command_given(int argc, char** argv) {
  // As the interpreter of a folder's bin/nvcc, whose path is the first argument.
  if (argc > 1 && contains(argv[0], k_launcher_folders) && name_of(argv[0]) == "launcher") {
    return Words{parent_of(argv[0]) + "/bin/nvcc"} + Words(argv + 2, argv + argc);
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  fs::path invoked = fs::absolute(reinterpret_cast<const char*>(getauxval(AT_EXECFN)));
  // Someone may have linked to a link of ours.
  while (!contains(invoked.string(), k_launcher_folders) && fs::is_symlink(invoked)) {
    invoked = fs::canonical(invoked.parent_path()) / fs::read_symlink(invoked);
  }
  const Words arguments(argv + 1, argv + argc);
  return contains(invoked.string(), k_launcher_folders) ? Words{invoked} + arguments : arguments;
}

// Links and questions such as --version need no daemon. An install's journal also lists the
// commands that compile and link at once, and its objects may be placeholders. nvcc must link for
// the GPUs that it compiled for. A JIT's library is stored for nodes that cannot link.
bool may_interest_daemon(const Words& command, const Caller& caller) {
  const Environment& environment = caller.environment;
  const bool is_followed = environment.contains(k_journal_variable);
  const bool has_link_to_fix =
      environment.contains(k_placeholders_variable) ||
      (command[0].ends_with("/nvcc") && variable(environment, k_gpus_variable));
  return std::ranges::any_of(command, [&](const std::string& word) {
    return word == "-c" || word == "--compile" || word == "-dc" || word == "--device-c" ||
           word.starts_with('@') || contains(word, "arch=compute_") ||
           asks_for_device_image(word) || (word == "-shared" && !jit_of(command, caller).empty()) ||
           (has_link_to_fix && word.ends_with(".o")) ||
           (is_followed && (is_source_name(word) || asks_for_native_code(word)));
  });
}

// A build ends with these, and its container may end with it.
bool links_objects(const Words& command) {
  return std::ranges::count(command, "-c") == 0 &&
         std::ranges::any_of(command, [](auto& word) { return word.ends_with(".o"); });
}

// The daemon cannot hold back a compiler that it does not run. So each of those locks one of a few
// bytes, and the lock passes to the compiler.
void await_free_core(const Environment& environment) {
  const int cores = std::atoi(variable(environment, k_jobs_variable).value_or("").c_str());
  const std::string journal = variable(environment, k_journal_variable).value_or("");
  if (cores <= 0 || access(journal.c_str(), W_OK) != 0) {
    return;
  }
  static File locks(journal, O_WRONLY);
  fcntl(locks.descriptor(), F_SETFD, 0);
  for (int attempt = 1; !locks.try_lock(attempt % cores); ++attempt) {
    std::this_thread::sleep_for(std::chrono::milliseconds(attempt % cores == 0 ? 50 : 0));
  }
}

void replay(const CompileReply& reply) {
  const auto create = [](const std::string& path) {
    unlink(path.c_str());  // As compilers do, since it may be a link to a file that must stay.
    return File(path, O_WRONLY | O_CREAT | O_TRUNC, 0666);
  };
  for (const auto& [path, stored] : reply.copies) {
    File original(stored, O_RDONLY);
    File copy = create(path);
    original.pour_into([&](std::string_view piece) { copy.write(piece); }, 256 << 10);
  }
  for (const auto& [path, bytes] : reply.files) {
    create(path).write(bytes);
  }
  std::fwrite(reply.printed.data(), 1, reply.printed.size(), stdout);
  std::fwrite(reply.messages.data(), 1, reply.messages.size(), stderr);
}

// Another setting may be what has failed, so the variable is then read alone.
bool is_verbose(const Caller& caller) {
  Caller bare = caller;
  std::erase_if(bare.environment, [](auto& each) { return each.first != "OPKILN_VERBOSE"; });
  for (const Caller& each : {caller, bare}) {
    try {
      return read_settings(each).verbose;
    } catch (const Error&) {
      continue;
    }
  }
  return false;
}

// nvcc looks for its parts beside the path that it was started by. A link that has them beside it
// is part of a toolkit's view.
std::string startable_path(const std::string& compiler) {
  const bool has_parts = fs::is_symlink(compiler) && is_present(compiler + ".profile");
  return compiler.ends_with("/nvcc") && !has_parts && real_path(compiler).ends_with("/nvcc")
             ? real_path(compiler)
             : compiler;
}

void append_folder(Environment& environment, const char* name, const std::string& folder) {
  const auto earlier = variable(environment, name);
  environment[name] = earlier ? *earlier + ":" + folder : folder;
}

CompileReply ask_daemon(const Words& command, const Caller& caller) {
  const std::string run =
      variable(caller.environment, k_run_variable).value_or(std::to_string(getpgrp()));
  CompileReply reply = request_compile({command, run}, {.describe = [&] { return caller; },
                                                        .reports_waiting = false,
                                                        .awaits_uploads_at_exit = false});
  replay(reply);
  return reply;
}

int launch(Words command) {
  if (command.empty()) {
    fail("name a compiler, as in: opkiln cc g++ -c main.cpp");
  }
  Caller caller = describe_caller();
  const std::string compiler = caller.program(command[0]);
  const std::string folder = parent_of(parent_of(command[0]));
  if (compiler.empty() && fs::is_symlink(folder + "/absent/" + name_of(command[0]))) {
    command[0] = name_of(command[0]);
    return ask_daemon(command, caller).status;
  }
  if (compiler.empty()) {
    command[0] = contains(command[0], k_launcher_folders) ? name_of(command[0]) : command[0];
    return become(command, caller.environment);
  }
  // A machine with no driver links with the toolkit's stubs. nvcc finds them by itself.
  const bool has_stubs = contains(command[0], k_launcher_folders) && !compiler.ends_with("/nvcc") &&
                         std::ranges::count(command, "-c") == 0 && is_present(folder + "/linker");
  if (has_stubs) {
    append_folder(caller.environment, "LIBRARY_PATH", folder + "/lib64/stubs");
  }
  command[0] = startable_path(compiler);
  const bool is_outermost = !variable(caller.environment, k_inside_variable);
  if (is_outermost && may_interest_daemon(command, caller)) {
    try {
      const CompileReply reply = ask_daemon(command, caller);
      if (reply.run_instead.empty()) {
        return reply.status;
      }
      command = reply.run_instead;
      if (reply.has_nvcc_flags) {
        caller.environment.erase("NVCC_PREPEND_FLAGS");
        caller.environment.erase("NVCC_APPEND_FLAGS");
      }
    } catch (const std::exception& error) {
      if (is_verbose(caller)) {
        fmt::print(stderr, "opkiln: {} runs uncached: {}\n", compiler, error.what());
      }
    }
    await_free_core(caller.environment);
  }
  if (is_outermost && links_objects(command)) {
    await_uploads(caller);
  }
  if (has_stubs) {
    // There ld looks for what a library needs, when it links a program with that library.
    append_folder(caller.environment, "LD_LIBRARY_PATH", folder + "/linker");
  }
  // CMake links CUDA targets with the g++ on the PATH that nvcc prints here, and that link must
  // come to us, since its objects are placeholders.
  if (const char* path = std::getenv("PATH");
      path != nullptr && caller.environment.contains(k_placeholders_variable) &&
      std::ranges::count(command, "CMakeCUDACompilerId.cu") > 0) {
    caller.environment["PATH"] = path;
  }
  caller.environment[k_inside_variable] = "1";
  return become(command, caller.environment);
}

}  // namespace
}  // namespace opkiln::client

int main(int argc, char** argv) try {
  return opkiln::client::launch(opkiln::client::command_given(argc, argv));
} catch (const std::exception& error) {
  std::fprintf(stderr, "opkiln: %s\n", error.what());
  return 1;
}
