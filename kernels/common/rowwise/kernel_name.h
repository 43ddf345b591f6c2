// Spells the name of an instantiation, such as "opkiln::norm::add_partials<float>".
#pragma once

#include "array.h"

namespace opkiln::rowwise {

class KernelName {
 public:
  explicit KernelName(const char* name) { append("opkiln::").append(name).append("<"); }

  KernelName& operator<<(const char* argument) { return append(argument).append(","); }
  KernelName& operator<<(bool flag) { return *this << (flag ? "true" : "false"); }

  KernelName& operator<<(Type type) {
    constexpr const char* k_names[] = {"opkiln::half", "opkiln::bfloat16", "float", "double"};
    return *this << k_names[static_cast<int>(type)];
  }

  __attribute__((noinline)) KernelName& operator<<(i32 number) {
    char digits[12] = {};
    char* first = digits + sizeof digits - 1;
    do {
      *--first = static_cast<char>('0' + number % 10);
      number /= 10;
    } while (number > 0);
    return *this << first;
  }

  const char* finish() {
    m_text[m_size - 1] = '>';
    m_text[m_size] = '\0';
    return m_text;
  }

 private:
  __attribute__((noinline)) KernelName& append(const char* text) {
    while (*text != '\0') {
      m_text[m_size++] = *text++;
    }
    return *this;
  }

  char m_text[128];
  int m_size = 0;
};

}  // namespace opkiln::rowwise
