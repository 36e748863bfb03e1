#pragma once

// How each kernel divides a product among its blocks, and their shared memory into stages.

#include "cuda/cost_model.h"

namespace switchglu::cuda {

struct Launch {
  Tiling tiling;
  Grid grid;
};

Launch tile(KernelKind kind, const Product& product, const Format& format, DType dtype,
            const Gpu& gpu);

/// The most pairs in one job.
int job_tokens(KernelKind kind, const Routing& routing);

/// Whether a block of the latency kernel can sum `top_k` strips.
bool fits_latency_block(const Layout& layout, int top_k, DType dtype, const Gpu& gpu);

}  // namespace switchglu::cuda
