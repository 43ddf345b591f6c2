#include "client/packing.hpp"

#include <vector>

#include "client/error.hpp"
#include "client/limits.hpp"

namespace opkiln::client {
namespace {

using nlohmann::json;

constexpr std::size_t k_max_packed_depth = 16;

// The library's own builder has no bounds: each byte may cost it a stack frame or a node.
class BoundedBuilder final : public json::json_sax_t {
 public:
  explicit BoundedBuilder(json& root) : m_next(&root) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(std::int64_t value) override { return add(value); }
  bool number_unsigned(std::uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string&) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(json::binary_t&) override { refuse_packed("it has a binary item"); }

  bool start_array(std::size_t items) override { return open(json::array(), items); }
  bool start_object(std::size_t items) override { return open(json::object(), items); }
  bool end_array() override { return close(); }
  bool end_object() override { return close(); }

  bool key(std::string& name) override {
    m_next = &(*m_open.back())[std::move(name)];
    return true;
  }

  bool parse_error(std::size_t, const std::string&, const json::exception& error) override {
    refuse_packed(error.what());
  }

 private:
  bool add(json value) {
    if (!m_open.empty() && m_open.back()->is_array()) {
      m_open.back()->push_back(nullptr);
      m_next = &m_open.back()->back();
    }
    *m_next = std::move(value);
    return true;
  }

  bool open(json container, std::size_t items) {
    if (m_open.size() == k_max_packed_depth) {
      refuse_packed("it is nested too deep");
    }
    m_items += items;
    if (m_items > k_max_packed_items) {
      fail("a message is over the limit of {} items. Use fewer flags, defines or functions.",
           k_max_packed_items);
    }
    add(std::move(container));
    m_open.push_back(m_next);
    return true;
  }

  bool close() {
    m_open.pop_back();
    return true;
  }

  json* m_next;  // Where a value goes that is not in an array.
  std::vector<json*> m_open;
  std::size_t m_items = 0;
};

}  // namespace

void refuse_packed(std::string_view cause) {
  fail("opkiln cannot decode its own data ({}). Reinstall it.", cause);
}

json parse_packed(std::string_view bytes) {
  json root;
  BoundedBuilder builder(root);
  json::sax_parse(bytes.begin(), bytes.end(), &builder, json::input_format_t::msgpack);
  return root;
}

std::string write_packed(const json& value) {
  std::string bytes;
  json::to_msgpack(value, bytes);
  return bytes;
}

}  // namespace opkiln::client
