#pragma once

#include "backend/backend.h"

namespace switchglu::cpu {

const Backend& backend();

/// The widest instruction set that this processor runs.
Isa best_isa();

}  // namespace switchglu::cpu
