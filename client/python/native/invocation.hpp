// One call from Python: its arguments, and what must stay alive while it runs.
#pragma once

#include <optional>
#include <vector>

#include "client/python/native/arrays.hpp"
#include "client/python/native/layout_cache.hpp"
#include "client/python/native/torch.hpp"
#include "client/runtime/op.hpp"

namespace opkiln::python {

class Invocation {
 public:
  // Without a `stream`, the call runs on that of its arrays' library, and is ordered before the
  // later work of their other libraries. With one, that order is the caller's to make.
  Invocation(PyObject* positional, PyObject* keywords, std::optional<void*> stream);

  // For a kernel, which may have its addresses from structs or variables, and no array at all.
  Invocation& with_current_stream_by_default();

  // Runs body(arguments, framework, arena) without the GIL.
  template <class Body>
  void run(const Body& body) {
    try {
      GilReleased gil;
      body(m_arguments, framework(gil), m_arena);
    } catch (const Error& error) {
      // A refused call has written nothing, but one that failed halfway may have.
      if (error.kind() == ErrorKind::failure && PyErr_Occurred() == nullptr) {
        bump_versions();
      }
      throw;
    }
    bump_versions();
  }

 private:
  struct Source {
    PyObject* object;
    client::Argument::Value* value;
  };

  void convert(PyObject* object, client::Argument::Value& value, bool in_list);
  client::ListArgument convert_list(PyObject* sequence);
  void convert_tensor(const Torch& torch, PyObject* tensor, client::Argument::Value& value);
  void convert_column(const Column& column, PyObject* object, client::Argument::Value& value);
  void note_torch(const Torch& torch, Device device);
  void export_producers(bool chooses_stream);
  client::Argument::Value adopt(Exported exported);
  client::Refusal refusal(ErrorKind kind, std::string_view reason);
  PyObject* keep(Ref object);
  client::Framework framework(GilReleased& gil);
  void bump_versions() const;

  client::Arena m_arena;
  std::span<client::Argument> m_arguments;
  std::optional<void*> m_stream;
  const Torch* m_torch = nullptr;
  bool m_torch_is_on_gpu = false;
  std::pmr::vector<Ref> m_kept{m_arena.resource()};
  std::pmr::vector<Source> m_torch_tensors{m_arena.resource()};
  std::pmr::vector<Source> m_columns{m_arena.resource()};
  std::pmr::vector<Source> m_producers{m_arena.resource()};
  std::vector<void*> m_other_streams;
  bool m_has_unknown_stream = false;
  std::vector<std::shared_ptr<void>> m_workspaces;
};

}  // namespace opkiln::python
