#pragma once

#include <string_view>

#include "backend/selection.h"
#include "switchglu/route.h"

namespace switchglu {

/// Refuses `routes` that do not hold `top_k` slots for each row of the input `name`.
Slots slots_of(const Routes& routes, int top_k, std::string_view name, const TensorView& input);

}  // namespace switchglu
