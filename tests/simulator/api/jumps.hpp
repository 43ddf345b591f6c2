// A few bytes of x86-64 that take a function's place.
#pragma once

#include <string>

namespace simulator {

// With a `text`, the target gets a lasting copy of that as its first argument.
std::string code_jumping_to(const void* target, const char* text = nullptr);

void overwrite_code(char* function, const std::string& code);
void* make_function(const std::string& code);

}  // namespace simulator
