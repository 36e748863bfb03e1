#pragma once

// What this processor offers.

#include <optional>

#include "switchglu/plan.h"

namespace switchglu::cpu {

/// Asking for AMX obtains the system's permission to use it, for the whole process.
bool has(Isa isa);
bool has_vnni();
bool is_amd();

/// The widest that it has, and that `cap` allows.
Isa widest_isa(std::optional<Isa> cap = {});

}  // namespace switchglu::cpu
