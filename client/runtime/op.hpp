// A loaded op. It never changes, and any number of threads may use it at once.
#pragma once

#include <functional>

#include "client/protocol/requests.hpp"
#include "client/runtime/argument.hpp"
#include "client/runtime/lazy.hpp"

namespace opkiln::client {

class Kernels;

// What the caller's framework brings to a call.
struct Framework {
  void* stream = nullptr;
  Requester requester;
  // GPU memory that is ordered on `stream` and lives until the call has returned. If this is
  // empty, the driver's is used.
  std::function<void*(Device, u64 bytes)> allocate;
};

class Op {
 public:
  Op(const OpSpec& spec, const Requester& requester);

  const std::string& name() const { return m_loaded.name; }
  const std::vector<Function>& functions() const { return m_loaded.functions; }

  // Leaves out what starts with an underscore, and the built-ins' kernels, in namespace opkiln.
  std::vector<std::string> public_names() const;

  // An instantiation's name gives its template. Throws an Error that lists the known names.
  const Function& find(std::string_view name) const;

  // `function` is one of functions(). The result is None, a bool, an Integer or a double.
  Argument::Value call(const Function& function, std::span<Argument> arguments,
                       const Framework& framework, Arena& arena) const;

  // `function` is find(name).
  void launch(const Function& function, std::string_view name, const LaunchShape& shape,
              std::span<Argument> arguments, const Framework& framework, Arena& arena) const;

  const Kernels& kernels() const;

 private:
  Thunk thunk(const Function& function) const;

  LoadedOp m_loaded;
  void* m_library = nullptr;
  std::vector<Lazy<Thunk>> m_thunks;
  Lazy<const Kernels*> m_kernels;
};

}  // namespace opkiln::client
