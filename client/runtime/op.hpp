// A loaded op. It never changes, and any number of threads may use it at once.
#pragma once

#include <functional>

#include "client/protocol/requests.hpp"
#include "client/runtime/argument.hpp"
#include "client/runtime/kernel.hpp"
#include "client/runtime/lazy.hpp"
#include "client/runtime/streams.hpp"

namespace opkiln::client {

class Kernels;

// What the caller's framework brings to a call.
struct Framework {
  void* stream = nullptr;
  Requester requester;
  // GPU memory that is ordered on `stream` and lives until the call has returned. If this is
  // empty, the driver's is used.
  std::function<void*(Device, u64 bytes)> allocate;
  Followers followers;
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
  void launch(const Function& function, std::string_view name, const Launch& launch,
              std::span<Argument> arguments, const Framework& framework, Arena& arena) const;

  // What launch() chooses among on that GPU, for which they are built if need be. With no `gpu`,
  // here and below, it is that of the thread's context.
  Functions signatures(std::string_view name, std::optional<int> gpu,
                       const Requester& requester) const;

  // A variable as it is declared for that GPU, and its bytes once all queued work is done.
  std::pair<Function, std::string> read(const Function& variable, std::optional<int> gpu,
                                        const Requester& requester) const;
  void write(const Function& variable, std::optional<int> gpu, std::span<Argument> value,
             const Framework& framework, Arena& arena) const;

  const Kernels& kernels() const;

 private:
  Thunk thunk(const Function& function) const;

  LoadedOp m_loaded;
  void* m_library = nullptr;
  std::vector<Lazy<Thunk>> m_thunks;
  Lazy<const Kernels*> m_kernels;
};

}  // namespace opkiln::client
