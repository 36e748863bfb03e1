#pragma once

#include <span>

#include "cuda/layout.h"
#include "formats/stored_layer.h"

namespace switchglu::cuda {

/// Repacks the experts from `first` on, on the current device and through a few megabytes of
/// staging, and waits until it is done.
void pack(const MatrixSpec& spec, int first, std::span<const HostMatrix> experts,
          const Matrix& matrix);

/// The inverse of `pack`, for one expert. It is in unpack.cu.
HostMatrix unpack(const MatrixSpec& spec, int expert, const Matrix& matrix);

/// The compute capability, such as 90, that the kernels run as on the current device; or 0 if this
/// build has none that it can run.
int compiled_architecture();

}  // namespace switchglu::cuda
