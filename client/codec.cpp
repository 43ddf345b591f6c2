#include "client/codec.hpp"

#include "client/packing.hpp"

template <>
struct nlohmann::adl_serializer<opkiln::client::Constant> {
  static void to_json(json& packed, const opkiln::client::Constant& constant) {
    std::visit(
        [&]<class T>(const T& value) {
          if constexpr (!std::is_same_v<T, std::monostate>) {
            packed = {constant.index(), value};
          }
        },
        constant);
  }

  // MessagePack does not tell a positive signed integer from an unsigned one; the index does.
  static void from_json(const json& packed, opkiln::client::Constant& constant) {
    switch (packed.is_null() ? 0 : opkiln::client::unpack_integer<int>(packed.at(0))) {
      case 1:
        constant = packed.at(1).get<bool>();
        break;
      case 2:
        constant = opkiln::client::unpack_integer<std::int64_t>(packed.at(1));
        break;
      case 3:
        constant = opkiln::client::unpack_integer<std::uint64_t>(packed.at(1));
        break;
      case 4:
        constant = packed.at(1).get<double>();
        break;
      default:
        constant = std::monostate{};
    }
  }
};

namespace opkiln {

OPKILN_PACKED(DType, it.code, it.bits, it.lanes)

namespace client {

OPKILN_PACKED(Cpu, it.architecture, it.features)
OPKILN_PACKED(Caller, it.environment, it.directory, it.cpu, it.glibc, it.package_dirs,
              it.python_prefix)
OPKILN_PACKED(OpSpec, it.op, it.source, it.defines, it.include_dirs, it.flags)
OPKILN_PACKED(ExtensionSpec, it.name, it.directory, it.sources, it.texts, it.cflags, it.cuda_cflags,
              it.ldflags, it.torch_dir, it.torch_includes, it.python_include, it.python_abi,
              it.cuda_home, it.nvcc)
OPKILN_PACKED(GpuTarget, it.capability, it.driver)

// These two are stored in records: a change needs a new k_key_version.
OPKILN_PACKED(Param, it.name, it.type, it.kind, it.dtype, it.writable, it.nullable, it.size,
              it.default_value)
OPKILN_PACKED(Function, it.name, it.kind, it.symbol, it.doc, it.params, it.result)

std::string encode(const Caller& caller) { return write_packed(caller); }
std::string encode(const OpSpec& spec) { return write_packed(spec); }
std::string encode(const ExtensionSpec& spec) { return write_packed(spec); }
std::string encode(const GpuTarget& gpu) { return write_packed(gpu); }
std::string encode_functions(const std::vector<Function>& functions) {
  return write_packed(functions);
}

Caller decode_caller(std::string_view bytes) { return unpack<Caller>(bytes); }
OpSpec decode_op_spec(std::string_view bytes) { return unpack<OpSpec>(bytes); }
ExtensionSpec decode_extension_spec(std::string_view bytes) { return unpack<ExtensionSpec>(bytes); }
GpuTarget decode_gpu_target(std::string_view bytes) { return unpack<GpuTarget>(bytes); }
std::vector<Function> decode_functions(std::string_view bytes) {
  return bytes.empty() ? std::vector<Function>{} : unpack<std::vector<Function>>(bytes);
}

}  // namespace client
}  // namespace opkiln
