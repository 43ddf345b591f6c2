#include "daemon/inputs/inputs.hpp"

#include <unistd.h>

#include <cstring>

#include "daemon/file_digests.hpp"
#include "daemon/inputs/quiet_inputs.hpp"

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

std::optional<std::string> first_change_among(std::string_view inputs, const Roots& roots) {
  for (Input input; !inputs.empty() && take_input(inputs, input);) {
    if (auto change = change_of(input, input.place.path(roots))) {
      return change;
    }
  }
  return std::nullopt;
}

// Empty if the first is malformed.
std::string_view take_inputs_of_one_root(std::string_view& inputs, std::uint16_t& root) {
  const std::string_view all = inputs;
  Input input;
  for (std::string_view rest = inputs; !rest.empty() && take_input(rest, input); inputs = rest) {
    if (inputs.size() < all.size() && input.place.root != root) {
      break;
    }
    root = input.place.root;
  }
  return all.substr(0, all.size() - inputs.size());
}

}  // namespace

std::string Place::path(const Roots& roots) const {
  return root == k_absolute ? name : roots.at(root).prefix() + name;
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

std::vector<Input> decode_inputs(std::string_view bytes) {
  std::vector<Input> inputs;
  for (Input input; !bytes.empty() && take_input(bytes, input); input = {}) {
    inputs.push_back(std::move(input));
  }
  return inputs;
}

std::optional<std::string> first_change(std::string_view inputs, const Roots& roots) {
  const auto check = [&](std::string_view some) { return first_change_among(some, roots); };
  while (!inputs.empty()) {
    std::uint16_t root = 0;
    const std::string_view run = take_inputs_of_one_root(inputs, root);
    if (run.empty()) {
      return "its list of headers is damaged";
    }
    auto change = root < roots.size()         ? check_unless_quiet(run, roots[root].path, check)
                  : root == Place::k_absolute ? check(run)
                                              : std::nullopt;
    if (change) {
      return change;
    }
  }
  return std::nullopt;
}

}  // namespace opkiln::daemon
