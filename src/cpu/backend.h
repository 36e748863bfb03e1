#pragma once

#include "ops/backend.h"

namespace switchglu::cpu {

const Backend& backend();

}  // namespace switchglu::cpu
