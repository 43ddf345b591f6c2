// The daemon has no environment and no stderr, and its clients survive its death. So the options
// are built in, and each report goes to a file.

// A 2 keeps the handler when the daemon resets its signals.
#define SHARED_OPTIONS \
  "log_path=" REPORTS "/report:handle_abort=2:handle_segv=2:handle_sigbus=2:handle_sigfpe=2"

const char* __asan_default_options(void) {
  return SHARED_OPTIONS ":check_initialization_order=1:strict_init_order=1";
}

const char* __ubsan_default_options(void) { return SHARED_OPTIONS ":print_stacktrace=1"; }

const char* __tsan_default_options(void) { return SHARED_OPTIONS ":atexit_sleep_ms=0"; }
