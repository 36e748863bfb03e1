#pragma once

#include "backend/backend.h"

namespace switchglu::cpu {

const Backend& backend();

}  // namespace switchglu::cpu
