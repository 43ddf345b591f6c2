// Checks a call's arguments against a signature, and lays them out as the function takes them.
#pragma once

#include <span>

#include "client/protocol/signature.hpp"
#include "client/runtime/argument.hpp"

namespace opkiln::client {

struct Binding {
  std::span<void*> values;  // As Thunk and cuLaunchKernel take them.
  Device device;            // The GPU that any of the tensors are on, else the CPU.
  bool takes_context;
};

// Throws an Error that names the argument at fault. `context` need not be filled in yet.
Binding bind_arguments(const Function& function, std::span<Argument> arguments,
                       const Context* context, Arena& arena);

}  // namespace opkiln::client
