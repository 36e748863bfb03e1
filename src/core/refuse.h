#pragma once

#include <fmt/format.h>

#include <utility>

#include "switchglu/error.h"

namespace switchglu {

/// Throws `InvalidInput`. A message names the thing, what came, and what was expected.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw InvalidInput(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace switchglu
