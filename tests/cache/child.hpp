// A second process on a store.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

namespace opkiln::cache::test {

template <class Work>
pid_t in_child_process(const Work& work) {
  const pid_t child = fork();
  if (child == 0) {
    _exit(work() ? 0 : 1);
  }
  return child;
}

inline int exit_status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

}  // namespace opkiln::cache::test
