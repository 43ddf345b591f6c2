#include <opkiln/opkiln.h>

#include <bit>
#include <limits>

#include "client/runtime/op.hpp"

struct opkiln_op : opkiln::client::Op {
  using Op::Op;
};

namespace opkiln::client {
namespace {

thread_local std::string g_last_error;

template <class Body>
opkiln_status report(const Body& body) {
  try {
    body();
    return OPKILN_OK;
  } catch (const Error& error) {
    g_last_error = error.what();
    return error.kind() == ErrorKind::type    ? OPKILN_TYPE_ERROR
           : error.kind() == ErrorKind::value ? OPKILN_VALUE_ERROR
                                              : OPKILN_ERROR;
  } catch (const std::exception& error) {
    g_last_error = error.what();
    return OPKILN_ERROR;
  }
}

template <class T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) {
    throw Error(ErrorKind::value, fmt::format("`{}` must not be NULL", name));
  }
  return pointer;
}

std::vector<std::string> read_strings(const char* const* strings) {
  std::vector<std::string> result;
  for (; strings != nullptr && *strings != nullptr; ++strings) {
    result.emplace_back(*strings);
  }
  return result;
}

OpSpec read_spec(const char* op, const opkiln_load_options* options) {
  OpSpec spec{.op = required(op, "op")};
  if (options == nullptr) {
    return spec;
  }
  if (options->size != sizeof *options) {
    throw Error(ErrorKind::value,
                "set options->size to sizeof(opkiln_load_options), and use a "
                "libopkiln at least as new as its header");
  }
  if (options->source != nullptr) {
    spec.source = options->source;
  }
  for (const std::string& define : read_strings(options->defines)) {
    const std::size_t equals = define.find('=');
    spec.defines[define.substr(0, equals)] =
        equals == define.npos ? "1" : define.substr(equals + 1);
  }
  spec.include_dirs = read_strings(options->include_dirs);
  spec.flags = read_strings(options->flags);
  return spec;
}

std::span<Argument> read_arguments(const opkiln_value* values, std::size_t count, bool in_list,
                                   Arena& arena);

Argument::Value read_value(const opkiln_value& value, bool in_list, Arena& arena) {
  switch (value.kind) {
    case OPKILN_NONE:
      return {};
    case OPKILN_INTEGER:
      return to_value(value.as.integer);
    case OPKILN_UNSIGNED:
      return to_value(value.as.unsigned_integer);
    case OPKILN_REAL:
      return value.as.real;
    case OPKILN_TENSOR:
    case OPKILN_CONST_TENSOR:
      return TensorArgument{.tensor = std::bit_cast<Tensor>(value.as.tensor),
                            .read_only = value.kind == OPKILN_CONST_TENSOR};
    case OPKILN_LIST: {
      const std::size_t size = in_list ? 0 : value.as.list.size;
      return ListArgument{read_arguments(value.as.list.items, size, true, arena).data(), size};
    }
  }
  return Refusal{ErrorKind::type, "has no valid opkiln_kind"};
}

std::span<Argument> read_arguments(const opkiln_value* values, std::size_t count, bool in_list,
                                   Arena& arena) {
  const std::span<Argument> arguments = arena.make<Argument>(count);
  for (std::size_t index = 0; index < count; ++index) {
    const opkiln_value& value = required(values, in_list ? "items" : "arguments")[index];
    arguments[index] = {read_value(value, in_list, arena), value.name != nullptr ? value.name : ""};
  }
  return arguments;
}

opkiln_value write_result(const Argument::Value& result) {
  if (const auto* real = std::get_if<double>(&result)) {
    return {.kind = OPKILN_REAL, .as = {.real = *real}};
  }
  if (const auto* flag = std::get_if<bool>(&result)) {
    return {.kind = OPKILN_INTEGER, .as = {.integer = *flag}};
  }
  const auto* integer = std::get_if<Integer>(&result);
  if (integer == nullptr) {
    return {};
  }
  if (integer->value > std::numeric_limits<i64>::max()) {
    return {.kind = OPKILN_UNSIGNED, .as = {.unsigned_integer = static_cast<u64>(integer->value)}};
  }
  return {.kind = OPKILN_INTEGER, .as = {.integer = static_cast<i64>(integer->value)}};
}

}  // namespace
}  // namespace opkiln::client

namespace client = opkiln::client;

const char* opkiln_version() { return OPKILN_VERSION; }

const char* opkiln_last_error() { return client::g_last_error.c_str(); }

opkiln_status opkiln_load(const char* op, const opkiln_load_options* options, opkiln_op** loaded) {
  return client::report([&] {
    *client::required(loaded, "loaded") = nullptr;
    *loaded = new opkiln_op(client::read_spec(op, options), {});
  });
}

void opkiln_release(opkiln_op* op) { delete op; }

const char* opkiln_function_name(const opkiln_op* op, size_t index) {
  return op != nullptr && index < op->functions().size() ? op->functions()[index].name.c_str()
                                                         : nullptr;
}

opkiln_status opkiln_call(const opkiln_op* op, const char* function, const opkiln_value* arguments,
                          size_t count, void* stream, opkiln_value* result) {
  return client::report([&] {
    const client::Function& found =
        client::required(op, "op")->find(client::required(function, "function"));
    client::Arena arena;
    const client::Argument::Value value = op->call(
        found, client::read_arguments(arguments, count, false, arena), {.stream = stream}, arena);
    if (result != nullptr) {
      *result = client::write_result(value);
    }
  });
}

opkiln_status opkiln_launch(const opkiln_op* op, const char* kernel,
                            const opkiln_launch_shape* shape, const opkiln_value* arguments,
                            size_t count, void* stream) {
  return client::report([&] {
    const client::Function& found =
        client::required(op, "op")->find(client::required(kernel, "kernel"));
    client::Arena arena;
    op->launch(found, kernel,
               {std::bit_cast<opkiln::LaunchShape>(*client::required(shape, "shape"))},
               client::read_arguments(arguments, count, false, arena), {.stream = stream}, arena);
  });
}
