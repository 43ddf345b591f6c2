#include "client/protocol/signature.hpp"

#include <cctype>

#include "base/error.hpp"

namespace opkiln::client {
namespace {

bool continues_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) || c == '_'; }

}  // namespace

bool needs_one_image(const Functions& functions) {
  return std::ranges::count(functions, FunctionKind::variable, &Function::kind) > 0 &&
         std::ranges::count(functions, FunctionKind::kernel_template, &Function::kind) > 0;
}

std::string normalise_instantiation(std::string_view name) {
  std::string normal;
  bool after_blank = false;
  for (const char c : name) {
    if (std::isspace(static_cast<unsigned char>(c))) {
      after_blank = true;
      continue;
    }
    if (!continues_word(c) && std::string_view("<>,:*&()+-.").find(c) == std::string_view::npos) {
      fail("'{}' is not the name of a kernel, such as 'fill<float, 4>'.", name);
    }
    if (after_blank && !normal.empty() && continues_word(normal.back()) && continues_word(c)) {
      normal += ' ';
    }
    normal += c;
    after_blank = false;
  }
  return normal;
}

}  // namespace opkiln::client
