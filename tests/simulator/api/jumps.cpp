#include "tests/simulator/api/jumps.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "tests/simulator/basics.hpp"

namespace simulator {
namespace {

constexpr std::string_view k_set_rax = "\x48\xb8";
constexpr std::string_view k_set_first_argument = "\x48\xbf";
constexpr std::string_view k_jump_to_rax = "\xff\xe0";

std::string with_value(std::string_view opcode, const void* value) {
  return std::string(opcode).append(reinterpret_cast<const char*>(&value), sizeof value);
}

}  // namespace

std::string code_jumping_to(const void* target, const char* text) {
  std::string code = text != nullptr ? with_value(k_set_first_argument, strdup(text)) : "";
  return code.append(with_value(k_set_rax, target)).append(k_jump_to_rax);
}

void overwrite_code(char* function, const std::string& code) {
  char* const page = function - reinterpret_cast<u64>(function) % sysconf(_SC_PAGESIZE);
  const u64 size = function + code.size() - page;
  if (mprotect(page, size, PROT_READ | PROT_WRITE | PROT_EXEC) == 0) {
    code.copy(function, code.size());
    mprotect(page, size, PROT_READ | PROT_EXEC);
  }
}

void* make_function(const std::string& code) {
  void* page = mmap(nullptr, code.size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  overwrite_code(static_cast<char*>(page), code);
  return page;
}

}  // namespace simulator
