#pragma once

#include "cuda/layout.h"

namespace switchglu::cuda {

/// Repacks on the current device, through a few megabytes of staging, and waits until it is done.
void pack(const StoredProjection& projection, const Matrix& matrix);

/// The compute capability, such as 90, that the kernels run as on the current device; or 0 if this
/// build has none that it can run.
int compiled_architecture();

}  // namespace switchglu::cuda
