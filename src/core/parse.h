#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace switchglu {

/// Returns the number that the whole of `text` spells, in any locale.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc{} || stop != end) return std::nullopt;
  return value;
}

}  // namespace switchglu
