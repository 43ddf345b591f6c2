#pragma once

#include <string>
#include <vector>

#include "client/protocol/signature.hpp"

namespace clang {
class ASTContext;
}

namespace opkiln::daemon {

struct Scanned {
  client::Function function;
  // As any compiler must see them too: fully qualified, and with no alias.
  std::string qualified_name;
  std::string result_type;
  Words param_types;
  // The lines of its declaration, where any error makes the reading unsafe.
  std::string file;
  unsigned first_line = 0;
  unsigned last_line = 0;
  std::string refusal;  // Why it cannot be called; else empty.
  std::string address;  // C++ that gives its address, even if it is overloaded.
  bool is_understood = true;
  bool is_instantiation = false;
};

// Starts the names of the variables that a scan points at the instantiations that it is asked for.
constexpr const char* k_instantiation_prefix = "opkiln_instantiation_";

// The extern "C" functions that a unit defines, or in CUDA its kernels, variables and
// instantiations, the last of which are named by their numbers.
std::vector<Scanned> read_signatures(clang::ASTContext& ast);

}  // namespace opkiln::daemon
