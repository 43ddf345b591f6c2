// CUB 2's device-wide algorithms took a last argument, `bool debug_synchronous`, and ignored it.
// CUB 3 refuses it. Each header in cub/device/ here includes the real one, and replaces its class
// by a derived one that accepts the argument again.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <tuple>
#include <type_traits>
#include <utility>

namespace opkiln_compat {

template <class... Types>
using Last = std::decay_t<std::tuple_element_t<sizeof...(Types), std::tuple<void*, Types...>>>;

inline cudaStream_t as_stream(cudaStream_t stream) { return stream; }

// Only a literal 0 or NULL ever compiled in that place.
inline cudaStream_t as_stream(long /*zero*/) { return nullptr; }

template <class Algorithm, class Tuple, std::size_t... indices>
cudaError_t call_up_to_stream(Algorithm algorithm, Tuple all, std::index_sequence<indices...>) {
  return algorithm(std::get<indices>(all)..., as_stream(std::get<sizeof...(indices)>(all)));
}

}  // namespace opkiln_compat

#define OPKILN_IGNORE_DEBUG_SYNCHRONOUS(Base, name)                                               \
  using Base::name;                                                                               \
  template <class... Rest,                                                                        \
            ::std::enable_if_t<::std::is_same_v<::opkiln_compat::Last<Rest...>, bool>, int> = 0>  \
  static cudaError_t name(void* storage, ::std::size_t& bytes, Rest&&... rest) {                  \
    return ::opkiln_compat::call_up_to_stream(                                                    \
        [&](auto&&... kept) { return Base::name(storage, bytes, kept...); }, ::std::tie(rest...), \
        ::std::make_index_sequence<sizeof...(Rest) - 2>());                                       \
  }
