// AT_DISPATCH calls this on its first argument, which until torch 2.6 could be a tensor's type().
#pragma once

namespace detail {

template <class Type>
auto scalar_type(const Type& type) -> decltype(type.scalarType()) {
  return type.scalarType();
}

}  // namespace detail
