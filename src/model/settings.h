#pragma once

// Numbers from config.json, within bounds.

#include <fmt/format.h>

#include <optional>

#include "checkpoint/json.h"

namespace switchglu::model {

/// Without `otherwise`, the value must be there.
inline int read_count(const Json& value, int most, std::optional<int> otherwise = {}) {
  if (!value && otherwise) return *otherwise;
  const int count = value.integer();
  if (count < 1 || count > most) value.reject(fmt::format("a whole number from 1 to {}", most));
  return count;
}

inline double read_positive(const Json& value, std::optional<double> otherwise = {}) {
  if (!value && otherwise) return *otherwise;
  const double number = value.number();
  if (number < 1e-30 || number > 1e30) value.reject("a number above 0, and of a usual size");
  return number;
}

}  // namespace switchglu::model
