#pragma once

#include <cstddef>

namespace switchglu {

template <class... Types>
struct TypeList {
  static constexpr std::size_t kSize = sizeof...(Types);
};

/// Calls `visitor(T{})` for the list's type number `index`.
template <class First, class... Rest, class Visitor>
constexpr decltype(auto) visit_type(TypeList<First, Rest...> /*list*/, std::size_t index,
                                    const Visitor& visitor) {
  if constexpr (sizeof...(Rest) > 0) {
    if (index > 0) return visit_type(TypeList<Rest...>{}, index - 1, visitor);
  }
  return visitor(First{});
}

}  // namespace switchglu
