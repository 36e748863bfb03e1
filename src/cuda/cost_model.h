#pragma once

// Which kernel serves a problem, and how it is tiled. Pure functions of the shapes and the card.

#include <cstdint>

#include "cuda/product.h"

namespace switchglu::cuda {

enum class KernelKind : std::uint8_t { kLatency, kStream };

/// `layout` is that of the last product. The size of the workspace is left to the caller.
Kernel choose_kernel(const Problem& problem, const Layout& layout, const Gpu& gpu);

struct Launch {
  Tiling tiling;
  Grid grid;
};

Launch tile(KernelKind kind, const Product& product, DType dtype, const Gpu& gpu);

/// The most pairs in one job of the stream kernel, and the most jobs that they can make.
int job_tokens(const Routing& routing);
int job_slots(const Routing& routing);

/// The most columns of blocks that the stream kernel has for a matrix.
int stream_columns(const Layout& layout);

}  // namespace switchglu::cuda
