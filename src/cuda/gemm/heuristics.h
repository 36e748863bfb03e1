#pragma once

// Which kernel serves a call, and how it is tiled. These are pure functions of the shapes and the
// card, and need no CUDA, so every build tests them against made-up cards.

#include <cstdint>
#include <span>

#include "core/context.h"
#include "cuda/params.h"

namespace switchglu::cuda {

enum class GemmKernel : std::uint8_t {
  kGemv,
  kGroupedMma,
  kPrefillMma,
  kGroupedWgmma,
  kGroupedFp8
};

/// Returns whether a kernel dequantizes whole weights, and hands down's rows to the sum in 16 bits.
constexpr bool is_prefill(GemmKernel kernel) { return kernel >= GemmKernel::kPrefillMma; }

/// Returns how many of a layer's `experts` uniformly random routing touches, on average.
double touched_experts(std::int64_t experts, const Routing& routing);

/// Returns whether a 16-bit call with too many tokens for `stream` quantizes its activations.
bool takes_fp8(std::span<const MatrixSpec> matrices, const Routing& routing,
               const OpContext& context, const Gpu& gpu);

/// `matrices` are the call's, in order. The path and the size of the workspace are left to the
/// caller.
CallPlan choose_kernel(std::span<const MatrixSpec> matrices, const ExpertCall& call,
                       const OpContext& context, const Gpu& gpu);

enum class DenseKernel : std::uint8_t {
  kSkinny,
  kStream,     ///< for a head, whose weights the prefill kernels would round
  kAsExperts,  ///< whichever `choose_kernel` gives a layer of one expert
};
DenseKernel choose_dense_kernel(const Gemm& gemm, bool batch_invariant, const Gpu& gpu);

/// Returns the most tokens that the `stream` kernel takes where a prefill kernel can take the rest.
int max_stream_tokens(std::int64_t experts, int top_k, const Gpu& gpu);

/// Under an `expert_map`, `stream` may take up to this many tokens. Every workspace has room for
/// them.
inline constexpr int kMaxMappedStreamTokens = 512;

/// Returns the most pairs in one M-tile.
int tile_m(GemmKernel kernel, std::span<const MatrixSpec> matrices, const Routing& routing,
           const Gpu& gpu);

/// Returns the group size that the format's kernels are compiled for, or 0 for the codec's generic
/// kernels. See `GemmConfig`.
int specialized_group_size(const Format& format, DType dtype);

/// Returns the group size that the format's FP8 kernel is compiled for, or 0 if it has none.
int fp8_group_size(const Format& format);

struct TiledLaunch {
  Tiling tiling;
  Grid grid;
};
TiledLaunch tile(GemmKernel kernel, const GemmParams& gemm, const Format& format, DType dtype,
                 const Gpu& gpu);

struct SkinnyLaunch : TiledLaunch {
  bool is_wide;
  int tile_m;
};
SkinnyLaunch tile_skinny(const Layout& layout, int tokens, DType dtype, const Gpu& gpu);

struct UnpackedLaunch {
  int tile_m;  ///< 0 for the GEMV, which needs no sort
  UnpackedStage stage;
  Grid grid;
};
/// `rows` are those of one chunk of the result.
UnpackedLaunch tile_unpacked(const MatrixSpec& spec, int rows, DType dtype, const Gpu& gpu);

}  // namespace switchglu::cuda
