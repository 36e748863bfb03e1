#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "core/parse.h"

namespace switchglu {

/// Returns the names of all the files of a series in order, from one such as
/// "model-00001-of-00003.safetensors". Any other name is a series of its own.
inline std::vector<std::string> series_of(std::string_view name, std::string_view extension) {
  constexpr std::string_view kNumber = "-00000";
  constexpr std::string_view kOf = "-of";
  const std::size_t tail_size = kOf.size() + kNumber.size() + extension.size();
  if (name.size() < kNumber.size() + tail_size || !name.ends_with(extension))
    return {std::string(name)};
  const std::string_view stem = name.substr(0, name.size() - kNumber.size() - tail_size);
  const std::string_view tail = name.substr(name.size() - tail_size);
  const auto count = parse_number<int>(tail.substr(kOf.size() + 1, kNumber.size() - 1));
  std::vector<std::string> series;
  for (int number = 1; tail.starts_with("-of-") && number <= count.value_or(0); ++number)
    series.push_back(fmt::format("{}-{:05}{}", stem, number, tail));
  return std::ranges::count(series, name) > 0 ? series : std::vector{std::string(name)};
}

}  // namespace switchglu
