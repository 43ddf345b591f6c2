// What stands outside functions.
#include "tests/simulator/ptx/terms.hpp"

namespace simulator::ptx {
namespace {

std::vector<Variable> parse_parameters(Lexer& lexer) {
  std::vector<Variable> parameters;
  if (lexer.accept("(") && !lexer.accept(")")) {
    do {
      parameters.push_back(parse_variable(lexer));
    } while (lexer.accept(","));
    lexer.expect(")");
  }
  return parameters;
}

Dim3 parse_extents(Lexer& lexer) {
  Dim3 extents{.x = static_cast<u32>(lexer.integer())};
  extents.y = lexer.accept(",") ? lexer.integer() : 1;
  extents.z = lexer.accept(",") ? lexer.integer() : 1;
  return extents;
}

Function parse_function(Lexer& lexer) {
  Function function{.is_kernel = lexer.next() == ".entry"};
  function.results = parse_parameters(lexer);
  function.name = lexer.next();
  function.parameters = parse_parameters(lexer);
  while (lexer.peek() != "{") {
    const std::string_view word = lexer.next();
    if (word == ";") {
      return function;
    }
    if (word == ".maxntid" || word == ".reqntid") {
      function.max_threads = parse_extents(lexer).volume();
    } else if (word == ".reqnctapercluster") {
      function.cluster = parse_extents(lexer);
    } else if (word == ".pragma") {
      lexer.skip_past(";");
    }
  }
  function.body = lexer;
  lexer.skip_braces();
  return function;
}

// Returns false if no directive about the whole module comes next.
bool parse_heading(Lexer& lexer, Module& module) {
  const u32 line = lexer.line();
  if (lexer.accept(".version")) {
    const std::string version(lexer.next());
    module.version = 10 * std::stoi(version) + (version.back() - '0');
  } else if (lexer.accept(".target")) {
    module.target = lexer.next().substr(std::strlen("sm_"));
  } else if (lexer.accept(".file")) {
    const u64 number = lexer.integer();
    const std::string_view quoted = lexer.next();
    module.files[number] = quoted.substr(1, quoted.size() - 2);
  } else if (!lexer.accept(".address_size")) {
    return false;
  }
  lexer.skip_rest_of_line(line);
  return true;
}

}  // namespace

Module parse_module(std::string_view text) {
  Module module;
  for (Lexer lexer(text); !lexer.peek().empty();) {
    const std::string_view word = lexer.peek();
    if (word == ".entry" || word == ".func") {
      const Function function = parse_function(lexer);
      if (Function& known = module.functions[function.name]; !known.body) {
        known = function;
      }
    } else if (space_declared_by(word)) {
      const Variable variable = parse_variable(lexer);
      module.variables[variable.name] = variable;
      lexer.expect(";");
    } else if (word == ".section") {
      lexer.skip_braces();
    } else if (word == ".pragma") {
      lexer.skip_past(";");
    } else if (word == ".visible" || word == ".extern" || word == ".weak" || word == ".common") {
      lexer.next();
    } else if (!parse_heading(lexer, module)) {
      lexer.reject();
    }
  }
  return module;
}

}  // namespace simulator::ptx
