#pragma once

// Which kernel serves a problem: a pure function of the shapes and the card.

#include <cstdint>
#include <span>

#include "cuda/product.h"

namespace switchglu::cuda {

enum class KernelKind : std::uint8_t { kLatency, kStream, kPrefill };

/// `matrices` are the call's, in order. The size of the workspace is left to the caller.
Kernel choose_kernel(const Problem& problem, std::span<const MatrixSpec> matrices, const Gpu& gpu);

/// Whether it goes to the dense kernel, and not to one of the experts' kernels.
bool suits_dense_kernel(const Linear& linear);

/// The most tokens that the stream kernel takes where the prefill kernel can take the rest.
int most_stream_tokens(std::int64_t experts, int top_k);

/// How many experts uniformly random routing touches, on average.
double touched_experts(std::int64_t experts, int tokens, int top_k);

}  // namespace switchglu::cuda
