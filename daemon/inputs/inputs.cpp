#include "daemon/inputs/inputs.hpp"

#include <unistd.h>

#include <cstring>

#include "daemon/file_digests.hpp"

namespace opkiln::daemon {
namespace {

constexpr size_t k_input_header_bytes = 3;

// Reuses the storage of `input`, since thousands are read for one hit. False if malformed.
bool take_input(std::string_view& bytes, Input& input) {
  input.state = static_cast<Input::State>(bytes[0]);
  const size_t digest_bytes = input.state == Input::file ? input.digest.bytes.size() : 0;
  const size_t name = k_input_header_bytes + digest_bytes;
  const size_t end = bytes.find('\0', name);
  if (end == std::string_view::npos) {
    return false;
  }
  input.place.root = static_cast<std::uint8_t>(bytes[1]) | static_cast<std::uint8_t>(bytes[2]) << 8;
  std::memcpy(input.digest.bytes.data(), &bytes[k_input_header_bytes], digest_bytes);
  input.place.name = bytes.substr(name, end - name);
  bytes.remove_prefix(end + 1);
  return true;
}

std::optional<std::string> change_of(const Input& input, const std::string& path) {
  if (input.state == Input::file) {
    const auto digest = file_digest(path);
    if (digest != input.digest) {
      return "header " + input.place.name + (digest ? " changed" : " is gone");
    }
  } else if (input.state == Input::missing ? access(path.c_str(), F_OK) == 0
                                           : file_stamp(path).has_value()) {
    return path + " is new on the include path";
  }
  return std::nullopt;
}

}  // namespace

std::string Place::path(const Roots& roots) const {
  return root == k_absolute ? name : roots.at(root).path + "/" + name;
}

std::string encode_inputs(const std::vector<Input>& inputs) {
  std::string bytes;
  for (const Input& input : inputs) {
    bytes += {input.state, static_cast<char>(input.place.root),
              static_cast<char>(input.place.root >> 8)};
    if (input.state == Input::file) {
      bytes.append(input.digest.bytes.begin(), input.digest.bytes.end());
    }
    bytes.append(input.place.name).push_back('\0');
  }
  return bytes;
}

std::optional<std::string> first_change(std::string_view inputs, const Roots& roots) {
  for (Input input; !inputs.empty();) {
    if (!take_input(inputs, input)) {
      return "its list of headers is damaged";
    }
    if (input.place.root < roots.size() || input.place.root == Place::k_absolute) {
      if (auto change = change_of(input, input.place.path(roots))) {
        return change;
      }
    }
  }
  return std::nullopt;
}

}  // namespace opkiln::daemon
