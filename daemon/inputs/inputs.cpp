#include "daemon/inputs/inputs.hpp"

#include <unistd.h>

#include <cstring>
#include <utility>

#include "base/file_stamps.hpp"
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
    const auto digest = cache::file_digest(path);
    if (digest != input.digest) {
      return (input.place.name.ends_with(".a") ? "library " : "header ") + input.place.name +
             (digest ? " changed" : " is gone");
    }
  } else if (input.state == Input::missing ? access(path.c_str(), F_OK) == 0
                                           : file_stamp(path).has_value()) {
    return path + " is new on the search path";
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

// Empty if the first is malformed. It passes over thousands for each hit, so it decodes none.
std::string_view take_inputs_of_one_root(std::string_view& inputs, std::uint16_t& root) {
  size_t end = 0;
  while (end + k_input_header_bytes < inputs.size() && inputs[end + 1] == inputs[1] &&
         inputs[end + 2] == inputs[2]) {
    const size_t digest_bytes = inputs[end] == Input::file ? sizeof(cache::Digest) : 0;
    const size_t last = inputs.find('\0', end + k_input_header_bytes + digest_bytes);
    if (last == std::string_view::npos) {
      break;
    }
    root = static_cast<std::uint8_t>(inputs[1]) | static_cast<std::uint8_t>(inputs[2]) << 8;
    end = last + 1;
  }
  return std::exchange(inputs, inputs.substr(end)).substr(0, end);
}

}  // namespace

std::string RootedPath::path(const Roots& roots) const {
  return root == k_absolute ? name : roots.at(root).prefix() + name;
}

bool is_per_process(const std::string& path) {
  return path.starts_with("/proc/") ||
         (path.starts_with("/dev/") && !path.starts_with("/dev/shm/"));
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

std::string tidy_inputs(std::string_view bytes) {
  std::vector<Input> inputs = decode_inputs(bytes);
  std::ranges::sort(inputs);
  inputs.erase(std::unique(inputs.begin(), inputs.end()), inputs.end());
  return encode_inputs(inputs);
}

std::optional<std::string> first_change(std::string_view inputs, const Roots& roots) {
  const auto check = [&](std::string_view some) { return first_change_among(some, roots); };
  while (!inputs.empty()) {
    std::uint16_t root = 0;
    const std::string_view run = take_inputs_of_one_root(inputs, root);
    if (run.empty()) {
      return "its list of headers is damaged";
    }
    auto change = root < roots.size() ? check_unless_quiet(run, roots[root].path, check)
                  : root == RootedPath::k_absolute ? check(run)
                                                   : std::nullopt;
    if (change) {
      return change;
    }
  }
  return std::nullopt;
}

}  // namespace opkiln::daemon
