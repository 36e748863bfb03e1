#pragma once

#include <optional>

#include "switchglu/tensor.h"

namespace switchglu::bench {

/// Returns the FLOP/s of cuBLAS's GEMM of large random matrices, on the current
/// device. cuBLAS is looked for at run time, since nothing else needs it.
std::optional<double> cublas_flop_rate(Device device, DType dtype);

}  // namespace switchglu::bench
