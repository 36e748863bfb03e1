#pragma once

#include "ops/backend.h"

namespace switchglu::cuda {

/// Returns zero without a driver.
int device_count();

/// Refuses a GPU that is missing, or that this build has no kernels for.
const Backend& backend(int device);

}  // namespace switchglu::cuda
