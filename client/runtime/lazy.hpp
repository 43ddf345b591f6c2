// Values that are made on first use. Nothing here takes a lock, since a lock that one thread holds
// while another forks stays locked in the child. Racing threads may each make a value; one is kept.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace opkiln::client {

template <class T>
class Lazy {
 public:
  Lazy() = default;
  Lazy(const Lazy&) = delete;
  Lazy& operator=(const Lazy&) = delete;
  ~Lazy() { delete m_value.load(); }

  // `make` returns a T. If it throws, the next call tries again.
  template <class Make>
  T& get(const Make& make) const {
    T* value = m_value.load(std::memory_order_acquire);
    if (value == nullptr) [[unlikely]] {
      std::unique_ptr<T> made(new T(make()));
      if (m_value.compare_exchange_strong(value, made.get())) {
        value = made.release();
      }
    }
    return *value;
  }

 private:
  mutable std::atomic<T*> m_value{nullptr};
};

// For a global that other threads may still use while the process exits.
template <class T>
union Immortal {
  constexpr Immortal() : value() {}
  ~Immortal() {}

  const T* operator->() const { return &value; }

  T value;
};

// A Lazy for each name.
template <class T>
class LazyMap {
 public:
  LazyMap() = default;
  LazyMap(const LazyMap&) = delete;
  LazyMap& operator=(const LazyMap&) = delete;

  ~LazyMap() {
    for (const std::atomic<Node*>& bucket : m_buckets) {
      for (Node* node = bucket.load(); node != nullptr;) {
        const std::unique_ptr<Node> owned(node);
        node = owned->next;
      }
    }
  }

  template <class Make>
  T& get(std::string_view name, const Make& make) const {
    return node_for(name).value.get(make);
  }

 private:
  struct Node {
    std::string name;
    Node* next;
    Lazy<T> value;
  };

  Node& node_for(std::string_view name) const {
    std::atomic<Node*>& bucket = m_buckets[std::hash<std::string_view>{}(name) % m_buckets.size()];
    Node* head = bucket.load(std::memory_order_acquire);
    while (true) {
      for (Node* node = head; node != nullptr; node = node->next) {
        if (node->name == name) {
          return *node;
        }
      }
      std::unique_ptr<Node> added(new Node{.name = std::string(name), .next = head});
      if (bucket.compare_exchange_strong(head, added.get())) {
        return *added.release();
      }
    }
  }

  mutable std::array<std::atomic<Node*>, 64> m_buckets{};
};

}  // namespace opkiln::client
