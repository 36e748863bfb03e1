// The launches of the gated delta rule.

#include <stdexcept>

#include "core/arena.h"
#include "cuda/chain/params.h"
#include "cuda/delta_rule/chunked.cuh"
#include "cuda/operators.h"

namespace switchglu::cuda {

namespace {

static_assert(sizeof(RecurrentDeltaRule<BFloat16, false>::Shared) + (2 << 10) <=
                  ChainShape::kDeltaRuleBytes,
              "a chain leaves room for a block, and for the shared memory that CUDA reserves");

struct ChunkedKernels {
  KernelFn<ChunkedParams> precompute, scan, gate;
};

ChunkedKernels chunked_kernels_for(DType dtype) {
  const auto of = []<class X>(X) {
    return ChunkedKernels{precompute_kernel<X>, scan_kernel<X>, gate_kernel<X>};
  };
  return dtype == DType::kFloat16 ? of(Float16{}) : of(BFloat16{});
}

KernelFn<GatedDeltaRule> recurrent_kernel_for(DType dtype, bool decodes) {
  return visit_float(dtype, [&]<class X>(X) {
    return decodes ? recurrent_kernel<X, true> : recurrent_kernel<X, false>;
  });
}

ChunkedParams lay_out(const GatedDeltaRule& op, Arena& arena) {
  const std::int64_t tokens = op.segments.tokens;
  ChunkedParams params{op, nullptr, nullptr, nullptr};
  params.vectors = arena.take<Float16>(tokens * params.vector_count() * kMaxDeltaDim);
  params.matrices = arena.take<Float16>(tokens * op.heads.value_heads * 2 * kChunkTokens);
  params.log_decays = arena.take<float>(tokens * op.heads.value_heads);
  return params;
}

void launch_chunked(const GatedDeltaRule& op, const Launcher& launcher, void* workspace) {
  using Scan = ChunkScan<Float16>;
  Arena arena(workspace);
  const ChunkedParams params = lay_out(op, arena);
  const ChunkedKernels kernels = chunked_kernels_for(op.dtype);
  const DeltaHeads& heads = op.heads;
  const int tokens = op.segments.tokens - op.segments.decode_tokens;
  const int segments = op.segments.count - op.segments.decode_tokens;
  launcher(kernels.precompute,
           {{ceil_div(tokens, kChunkTokens), heads.key_heads}, {kChunkedThreads}}, params);
  launcher(kernels.scan,
           {{ceil_div(heads.value_dim, Scan::kColumns), heads.value_heads, segments},
            {kChunkedThreads},
            Scan::kSharedBytes},
           params);
  launcher(kernels.gate, {{tokens, ceil_div(heads.value_heads, kChunkedWarps)}, {kChunkedThreads}},
           params);
}

}  // namespace

std::size_t workspace_of(const GatedDeltaRule& op, const Gpu& /*gpu*/) {
  Arena arena;
  if (op.dtype != DType::kFloat32) lay_out(op, arena);
  return arena.used();
}

void launch(const GatedDeltaRule& op, const OpContext& context, const Gpu& gpu) {
  if (op.convolution.dilation != 1) throw std::logic_error("the delta rule takes no dilation");
  const Launcher launcher{gpu, context.stream};
  const Segments& segments = op.segments;
  const bool verifies = segments.draft_slots != nullptr;
  // The chunked form's bits depend on where a step starts, and it has no state between its tokens.
  const bool may_chunk = op.dtype != DType::kFloat32 && !context.batch_invariant && !verifies;
  const int recurrent = may_chunk ? segments.decode_tokens : segments.count;
  if (recurrent > 0) {
    launcher(recurrent_kernel_for(op.dtype, recurrent == segments.decode_tokens),
             {{op.heads.group(), op.heads.key_heads, recurrent}, {kRecurrentWarps * kWarpSize}},
             op);
  }
  if (recurrent < segments.count) launch_chunked(op, launcher, context.workspace);
  if (segments.decode_tokens < segments.count && !verifies)
    launch(SaveHistory{op.convolution, segments, op.dtype}, context, gpu);
}

void prepare_delta_rule(const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) {
    for (const bool decodes : {false, true}) prepare(recurrent_kernel_for(dtype, decodes), gpu);
    const auto [precompute, scan, gate] = chunked_kernels_for(dtype);
    for (const auto kernel : {precompute, scan, gate}) prepare(kernel, gpu);
  }
}

}  // namespace switchglu::cuda
