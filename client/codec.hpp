// The parts of requests as bytes. Decoding throws Error.
#pragma once

#include <string>
#include <string_view>

#include "client/caller.hpp"
#include "client/extension.hpp"
#include "client/requests.hpp"

namespace opkiln::client {

std::string encode(const Caller& caller);
std::string encode(const OpSpec& spec);
std::string encode(const ExtensionSpec& spec);
std::string encode(const GpuTarget& gpu);

Caller decode_caller(std::string_view bytes);
OpSpec decode_op_spec(std::string_view bytes);
ExtensionSpec decode_extension_spec(std::string_view bytes);
GpuTarget decode_gpu_target(std::string_view bytes);

}  // namespace opkiln::client
