#include "cuda/cost_model.h"

#include <algorithm>
#include <cmath>

#include "backend/linear.h"
#include "cuda/tiling.h"

namespace switchglu::cuda {
namespace {

// Measured on Hopper.

/// What a multiprocessor decodes and multiplies by a few tokens.
constexpr double kWeightsPerCycle = 29;
/// Of a card's nominal bandwidth.
constexpr double kReadEfficiency = 0.94;
/// What the sort, the queue and the sum cost.
constexpr double kSortingSeconds = 5e-6;
/// The L2 cache serves most of the latency kernel's repeated reads, but not all.
constexpr double kLatencyPairsPerExpert = 1.25;
/// Past this many tokens for the average expert, the stream kernel's arithmetic outlasts its reads.
constexpr int kStreamTokensPerExpert = 8;

Kernel kernel(KernelKind kind, std::string_view reason) {
  constexpr std::string_view kNames[] = {"latency", "stream", "prefill"};
  return {static_cast<int>(kind), kNames[static_cast<int>(kind)], reason};
}

/// The stream kernel decodes an expert once, and the latency kernel for each of its pairs.
bool sorting_pays(const Problem& problem, std::span<const MatrixSpec> matrices, const Gpu& gpu) {
  double reading = 0;
  double decoding = 0;
  for (const MatrixSpec& matrix : matrices) {
    reading += static_cast<double>(matrix.expert_bytes()) / (kReadEfficiency * gpu.bandwidth);
    decoding += static_cast<double>(matrix.rows * matrix.columns) /
                (kWeightsPerCycle * gpu.multiprocessors * gpu.clock);
  }
  const double pairs = problem.tokens * problem.top_k;
  const double experts = touched_experts(matrices.front().experts, problem.tokens, problem.top_k);
  return pairs > kLatencyPairsPerExpert * experts ||
         pairs * decoding > experts * std::max(reading, decoding) + kSortingSeconds;
}

}  // namespace

Kernel choose_kernel(const Problem& problem, std::span<const MatrixSpec> matrices, const Gpu& gpu) {
  if (problem.batch_invariant) {
    return kernel(KernelKind::kStream, "batch invariance keeps one kernel for every batch size");
  }
  if (problem.tokens > most_stream_tokens(matrices.front().experts, problem.top_k)) {
    if (!gpu.has_wgmma) return kernel(KernelKind::kStream, "the prefill kernel needs Hopper");
    if (problem.dtype == DType::kFloat32) {
      return kernel(KernelKind::kStream, "the prefill kernel takes only 16-bit activations");
    }
    if (!problem.may_round_weights) {
      return kernel(KernelKind::kStream, "the prefill kernel would lose digits of such scales");
    }
    return kernel(KernelKind::kPrefill, "experts have tokens enough for warpgroup MMAs");
  }
  if (problem.tokens > 1 && sorting_pays(problem, matrices, gpu)) {
    return kernel(KernelKind::kStream, "each expert's weights stream past its tokens");
  }
  if (!fits_latency_block(Layout(matrices.back()), problem.top_k, problem.dtype, gpu)) {
    return kernel(KernelKind::kStream, "a token's experts do not fit in one block");
  }
  return kernel(KernelKind::kLatency, "so few tokens share too few experts to repay a sort");
}

bool suits_dense_kernel(const Linear& linear) {
  // It reads the tokens again for every strip, but the others have too few tiles for a few tokens.
  constexpr int kMostTokens = 96;
  if (linear.batch_invariant) return true;
  const bool widens = linear.y_type != linear.dtype;
  // The latency kernel has the quicker loop for one, but writes float32 only in whole strips.
  if (linear.tokens == 1) return widens && linear.weights.spec.rows % kStripRows != 0;
  return widens || linear.tokens <= kMostTokens;
}

int most_stream_tokens(std::int64_t experts, int top_k) {
  return std::max(static_cast<int>(kStreamTokensPerExpert * experts / top_k), kPrefillGranule);
}

double touched_experts(std::int64_t experts, int tokens, int top_k) {
  const auto count = static_cast<double>(experts);
  return count * (1 - std::pow(std::max(1 - top_k / count, 0.0), tokens));
}

}  // namespace switchglu::cuda
