#pragma once

#include <map>
#include <mutex>
#include <optional>

namespace opkiln::inline base {

// A map for many threads that forgets what has not been used lately. It has two generations, and
// the older goes when the newer reaches half of the capacity.
template <class Name, class Value>
class BoundedCache {
 public:
  explicit BoundedCache(std::size_t capacity) : m_capacity(capacity) {}

  std::optional<Value> find(const Name& name) {
    const std::lock_guard lock(m_mutex);
    if (auto old = m_newer.contains(name) ? typename Map::node_type() : m_older.extract(name)) {
      add(name, std::move(old.mapped()));
    }
    const auto found = m_newer.find(name);
    return found == m_newer.end() ? std::nullopt : std::optional(found->second.first);
  }

  void put(const Name& name, Value value, std::size_t weight = 1) {
    const std::lock_guard lock(m_mutex);
    m_older.erase(name);
    add(name, {std::move(value), weight});
  }

 private:
  using Map = std::map<Name, std::pair<Value, std::size_t>>;

  void add(const Name& name, Map::mapped_type weighed) {
    m_weight += weighed.second;
    if (m_weight > m_capacity / 2) {
      m_older = std::move(m_newer);
      m_newer.clear();
      m_weight = weighed.second;
    }
    m_newer.insert_or_assign(name, std::move(weighed));
  }

  std::size_t m_capacity;
  std::size_t m_weight = 0;
  std::mutex m_mutex;
  Map m_newer;
  Map m_older;
};

}  // namespace opkiln::inline base
