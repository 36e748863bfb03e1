#include <algorithm>

#include "cuda/attention_kernel.cuh"
#include "cuda/operators.h"

namespace switchglu::cuda {
namespace {

constexpr int kMostSplits = 32;

struct AttentionKernel {
  Entry<AttentionLaunch> entry;
  int rows;
  int shared_bytes;
};

template <bool kIsFlat>
AttentionKernel kernel_for(DType dtype, int head_size) {
  return visit_float(dtype, [&]<class X>(X) {
    const auto of_size = []<int kSize>(std::integral_constant<int, kSize>) {
      using Block = Attender<X, kSize, kIsFlat>;
      return AttentionKernel{attention_kernel<X, kSize, kIsFlat>, Block::kRows,
                             Block::kSharedBytes};
    };
    return head_size <= kMaxHeadSize / 2 ? of_size(std::integral_constant<int, kMaxHeadSize / 2>())
                                         : of_size(std::integral_constant<int, kMaxHeadSize>());
  });
}

Entry<AttentionLaunch> merging_entry(DType dtype) {
  return visit_float(dtype, []<class X>(X) { return merging_kernel<X>; });
}

/// Single tokens times their splits, at most: enough blocks to fill the GPU. It cannot depend on
/// their positions, which a graph does not know.
int most_shares(const Attention& attention, const Gpu& gpu) {
  return 3 * gpu.multiprocessors / attention.cache.heads.keys;
}

}  // namespace

std::size_t workspace_bytes(const Attention& attention, const Gpu& gpu) {
  const Heads& heads = attention.cache.heads;
  return sizeof(float) * most_shares(attention, gpu) * heads.queries * partial_floats(heads.size);
}

void launch(const Attention& attention, const Gpu& gpu) {
  const Launcher launch{gpu, attention.stream};
  const auto [heads, dtype, data] = attention.cache;
  const int singles = attention.batch_invariant ? 0 : attention.singles;
  if (singles > 0) {
    const int splits = std::clamp(most_shares(attention, gpu) / singles, 1, kMostSplits);
    const AttentionLaunch arguments{.attention = attention, .splits = splits};
    const auto [entry, rows, shared_bytes] = kernel_for<true>(dtype, heads.size);
    launch(entry,
           {dim3(ceil_div(heads.group(), rows) * splits, heads.keys, singles), kAttentionThreads,
            shared_bytes},
           arguments);
    if (splits > 1)
      launch(merging_entry(dtype), {dim3(heads.queries, singles), kWarpSize}, arguments);
  }
  if (singles < attention.count) {
    const auto [entry, rows, shared_bytes] = kernel_for<false>(dtype, heads.size);
    const int tokens = attention.singles == attention.count ? 1 : kPageTokens;
    launch(entry,
           {dim3(ceil_div(tokens * heads.group(), rows), heads.keys, attention.count - singles),
            kAttentionThreads, shared_bytes},
           AttentionLaunch{.attention = attention, .first_stretch = singles});
  }
}

void prepare_attention(DType dtype, const Gpu& gpu) {
  for (const int size : {kMaxHeadSize / 2, kMaxHeadSize}) {
    prepare(kernel_for<true>(dtype, size).entry, gpu);
    prepare(kernel_for<false>(dtype, size).entry, gpu);
  }
  prepare(merging_entry(dtype), gpu);
}

}  // namespace switchglu::cuda
