#pragma once

// Which kernel serves a problem, and how it is tiled. Pure functions of the shapes and the card.

#include <cstdint>
#include <span>

#include "cuda/product.h"

namespace switchglu::cuda {

enum class KernelKind : std::uint8_t { kLatency, kStream, kPrefill };

/// `matrices` are the call's, in order. The size of the workspace is left to the caller.
Kernel choose_kernel(const Problem& problem, std::span<const MatrixSpec> matrices, const Gpu& gpu);

/// The most tokens that the stream kernel takes where the prefill kernel can take the rest.
int most_stream_tokens(std::int64_t experts, int top_k);

struct Launch {
  Tiling tiling;
  Grid grid;
};

Launch tile(KernelKind kind, const Product& product, DType dtype, const Gpu& gpu);

/// The most pairs in one job.
int job_tokens(KernelKind kind, const Routing& routing);

/// The stream kernel's warps along the rows of one matrix.
int stream_shares(const Layout& layout);

}  // namespace switchglu::cuda
