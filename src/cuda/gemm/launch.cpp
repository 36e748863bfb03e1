// The workspace and the launches of every GEMM.

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <utility>

#include "cuda/gemm/heuristics.h"
#include "cuda/gemm/kernels.h"
#include "cuda/operators.h"
#include "formats/codec_list.h"

namespace switchglu::cuda {

namespace {

GemmKernels kernels_for(const Format& format, DType dtype, int group_size) {
  GemmKernels kernels;
  visit_codec(format, [&]<class Codec>(Codec) {
    find_kernels<Codec, false>(kernels, dtype, group_size);
    if constexpr (kBuiltWithWgmma) find_kernels<Codec, true>(kernels, dtype, group_size);
  });
  return kernels;
}

GemmKernels kernels_for(const Format& format, DType dtype) {
  return kernels_for(format, dtype, specialized_group_size(format, dtype));
}

KernelFn<GroupedParams> grouped_kernel(GemmKernel kernel, const Format& format, DType dtype) {
  if (kernel == GemmKernel::kGroupedFp8)
    return kernels_for(format, DType::kBFloat16, fp8_group_size(format)).grouped_fp8;
  const GemmKernels kernels = kernels_for(format, dtype);
  if (kernel == GemmKernel::kGroupedMma) return kernels.grouped_mma;
  if (kernel == GemmKernel::kPrefillMma) return kernels.prefill_mma;
  return format.is_symmetric ? kernels.symmetric_wgmma : kernels.grouped_wgmma;
}

/// The sums of squares of a wider row take each warp a second round of loads, which costs more than
/// the norm's own launch.
constexpr int kMaxDeferredColumns = 2048;

/// Only the GEMV and the narrow skinny GEMM apply norms, and `CallPlan::defers_norms` promises
/// those.
void expect_none(const DeferredNorms& norms) {
  if (norms.input || norms.output) throw std::logic_error("this GEMM cannot take a deferred norm");
}

/// What the sort writes: the sorted routing, and the scheduler's counters, which it clears.
struct SortWorkspace {
  static constexpr int kMaxLaunches = 3;

  /// An expert with several M-tiles has at least one MMA's tokens in each.
  static int max_m_tiles(int pairs) {
    return std::min(pairs, pairs / kMmaTokens + int{kMaxExperts} + 1);
  }

  SortWorkspace(Arena& arena, int pairs)
      : sorted{arena.take<ScoredPair>(pairs), arena.take<SwizzleGroup>(max_m_tiles(pairs)),
               arena.take<int>(1)},
        zero_bytes(arena.used()),
        next_tiles(arena.take<int>(kMaxLaunches)),
        finished_warps(arena.take<int>(max_m_tiles(pairs))) {
    zero_bytes = arena.used() - zero_bytes;
  }

  SortedRouting sorted;
  /// It counts from `next_tiles`. Whatever else should start at zero may follow, and add itself.
  std::size_t zero_bytes;
  int* next_tiles;  ///< one for each launch
  int* finished_warps;
};

/// A GEMM's input, quantized.
struct Fp8Rows {
  E4M3* data = nullptr;
  int* exponents = nullptr;
};

struct GluWorkspace {
  /// With a null buffer it only finds the size.
  GluWorkspace(void* buffer, const GluSpec& spec, const ExpertCall& call, Path path,
               GemmKernel kernel)
      : arena(buffer),
        sort(arena, call.routing.pairs()),
        activation_type(kernel == GemmKernel::kGroupedFp8 ? DType::kBFloat16 : call.dtype),
        result_type(is_prefill(kernel) ? activation_type : DType::kFloat32) {
    const std::int64_t pairs = call.routing.pairs();
    const std::int64_t values = pairs * Layout(spec.gate).padded_n();
    const std::int64_t result_values = pairs * Layout(spec.down).padded_n();

    // Every type has room for exponents, so that a wider type never needs less.
    const auto take_exponents = [&](Intermediate& rows, std::int64_t count, DType dtype) {
      const std::size_t before = arena.used();
      rows.exponents = arena.take<std::uint8_t>(count / kTileN);
      int* largest = arena.take<int>(pairs);
      if (kernel != GemmKernel::kGemv) rows.largest = largest;
      if (dtype == DType::kFloat16) sort.zero_bytes += arena.used() - before;
    };
    take_exponents(activations, values, activation_type);
    take_exponents(results, result_values, result_type);
    activations.data = arena.take<std::byte>(values * static_cast<int>(size_of(activation_type)));
    results.data = arena.take<std::byte>(result_values * static_cast<int>(size_of(result_type)));
    if (path == Path::kGatherQmm) {
      gate = arena.take<float>(values);
      up = spec.has_gate() ? arena.take<float>(values) : gate;
    }
    if (kernel == GemmKernel::kGroupedFp8) {
      const std::int64_t x_rows = spec.gate.is_permuted() ? pairs : call.routing.tokens;
      fp8_x = {arena.take<E4M3>(x_rows * spec.hidden_size()), arena.take<int>(x_rows)};
      fp8_activations = {arena.take<E4M3>(values), arena.take<int>(pairs)};
    }
  }

  Arena arena;
  SortWorkspace sort;
  DType activation_type;
  Intermediate activations;
  DType result_type;
  Intermediate results;  ///< each pair's row, before the sum
  float* gate = nullptr;
  float* up = nullptr;
  Fp8Rows fp8_x, fp8_activations;
};

struct UnpackedWorkspace {
  UnpackedWorkspace(void* buffer, const UnpackedGemm& op)
      : chunk_rows(std::min(op.rows, kMaxChunkPairs)),
        arena(buffer),
        ids(arena.take<int>(chunk_rows)),
        sort(arena, chunk_rows) {}

  int chunk_rows;
  Arena arena;
  int* ids;
  SortWorkspace sort;
};

/// Launches a call's GEMMs in turn, after the sort if they need one.
class GemmSequence {
 public:
  GemmSequence(std::span<const MatrixSpec> matrices, const ExpertCall& call, const CallPlan& plan,
               const SortWorkspace& workspace, const Launcher& launch)
      : call_(call),
        kernel_(static_cast<GemmKernel>(plan.kernel)),
        tile_m_(tile_m(kernel_, matrices, call.routing, launch.gpu)),
        workspace_(workspace),
        launch_(launch) {}

  struct Tiled {
    GemmParams params;
    Format format;
    Grid grid;
  };

  /// Completes `params`, which come with their input and their epilogue. `up` is for a fused gate.
  Tiled tile(GemmParams params, const PackedMatrix& weights, const PackedMatrix* up = nullptr) {
    params.layout = Layout(weights.spec);
    params.weights[0] = WeightParts(weights);
    params.weights[1] = up == nullptr ? params.weights[0] : WeightParts(*up);
    params.routing = call_.routing;
    params.is_first = std::exchange(is_first_, false);
    const auto [tiling, grid] =
        cuda::tile(kernel_, params, weights.spec.format, call_.dtype, launch_.gpu);
    params.tiling = tiling;
    return {params, weights.spec.format, grid};
  }

  void launch(const Tiled& gemm) {
    if (kernel_ == GemmKernel::kGemv) {
      launch_(kernels_for(gemm.format, call_.dtype).gemv, gemm.grid, gemm.params);
    } else {
      launch_grouped(gemm, {.gemms = {gemm.params}});
    }
  }

  /// `second` reads what `first` writes. They run back to back in one launch where they can.
  void launch(const Tiled& first, const Tiled& second) {
    if (kernel_ != GemmKernel::kGemv && first.format == second.format) {
      launch_grouped(first, {.gemms = {first.params, second.params}, .gemm_count = 2});
    } else {
      launch(first);
      launch(second);
    }
  }

 private:
  void launch_grouped(const Tiled& first, GroupedParams params) {
    expect_none(call_.norms);
    if (launches_ == 0) {
      launch_sort(launch_, {.routing = call_.routing,
                            .sorted = workspace_.sorted,
                            .tile_m = tile_m_,
                            .zeros = workspace_.next_tiles,
                            .zero_bytes = static_cast<int>(workspace_.zero_bytes)});
    }
    params.sorted = workspace_.sorted;
    params.next_tile = workspace_.next_tiles + launches_++;
    params.finished_warps = workspace_.finished_warps;
    launch_(grouped_kernel(kernel_, first.format, call_.dtype), first.grid, params);
  }

  const ExpertCall& call_;
  GemmKernel kernel_;
  int tile_m_;
  const SortWorkspace& workspace_;
  Launcher launch_;
  /// A call without ids has no routing to wait for.
  bool is_first_ = call_.routing.ids.data != nullptr;
  int launches_ = 0;
};

GemmInput input_of(const ExpertCall& call, const MatrixSpec& spec) {
  return {.data = call.x,
          .stride = static_cast<int>(spec.columns),
          .pairs_per_row = call.x_per_pair ? 1 : call.routing.top_k,
          .vectorized = is_aligned(call.x, 16) && spec.columns * size_of(call.dtype) % 16 == 0};
}

Epilogue down_epilogue(const ExpertCall& call, const CallPlan& plan) {
  const auto kernel = static_cast<GemmKernel>(plan.kernel);
  // The FP8 kernel does not know y's type, so without scores a sum of one row converts to that.
  if (call.routing.scores == nullptr && kernel != GemmKernel::kGroupedFp8) return Epilogue::kStore;
  if (is_prefill(kernel)) return Epilogue::kScaleRounded;
  const bool sums = kernel == GemmKernel::kGemv && plan.path == Path::kFused;
  return sums ? Epilogue::kScaleAndSum : Epilogue::kScaleFloat32;
}

/// Quantizes the `rows` of the input of `weights`, and returns the input that they then are.
GemmInput quantized(const Launcher& launcher, const PackedMatrix& weights, GemmInput x, DType dtype,
                    int rows, const Fp8Rows& to) {
  launch_fp8_rows(launcher, {x, rows, to.data, to.exponents, weights.spec.format.has_exact_fp8()},
                  dtype);
  x.data = to.data;
  x.largest = to.exponents;
  return x;
}

/// Launches one projection, into the call's y.
void launch_projection(const PackedMatrix& weights, const ExpertCall& call, const CallPlan& plan,
                       Epilogue epilogue, const OpContext& context, const Gpu& gpu,
                       bool shares_input = false) {
  Arena arena(context.workspace);
  const SortWorkspace workspace(arena, call.routing.pairs());
  GemmSequence gemms({&weights.spec, 1}, call, plan, workspace, {gpu, context.stream});
  gemms.launch(gemms.tile({.x = input_of(call, weights.spec),
                           .shares_input = shares_input,
                           .epilogue = epilogue,
                           .floats = static_cast<float*>(call.y),
                           .y = call.y,
                           .norms = call.norms},
                          weights));
}

std::size_t sort_bytes(int pairs) {
  Arena arena;
  const SortWorkspace workspace(arena, pairs);
  return arena.used();
}

}  // namespace

CallPlan plan(const GluSpec& spec, Path path, const ExpertCall& call, const OpContext& context,
              const Gpu& gpu) {
  const GluMatrices matrices = spec.matrices();
  const OpContext allowed = path == Path::kFused ? context : context.exact();
  const auto bytes_of = [&](GemmKernel kernel, int tokens) {
    ExpertCall other = call;
    other.routing.tokens = tokens;
    return GluWorkspace(nullptr, spec, other, path, kernel).arena.used();
  };
  CallPlan chosen = choose_kernel(matrices, call, allowed, gpu);
  // The workspace also serves calls with fewer tokens, a type that is no wider or an `expert_map`,
  // which may take other kernels. `stream` keeps wider rows than the prefill kernels, and FP8 keeps
  // more of them.
  const int tokens = call.routing.tokens;
  const int top_k = call.routing.top_k;
  const bool has_prefill = is_prefill(static_cast<GemmKernel>(chosen.kernel)) &&
                           !spec.exceeds(DType::kFloat16) && !spec.exceeds(DType::kBFloat16);
  const int stream_tokens = std::min(
      tokens, std::max(max_stream_tokens(spec.experts(), top_k, gpu), kMaxMappedStreamTokens));
  chosen.workspace_bytes =
      std::max({bytes_of(GemmKernel::kGroupedMma, has_prefill ? stream_tokens : tokens),
                bytes_of(GemmKernel::kGroupedWgmma, tokens),
                takes_fp8(matrices, {.tokens = tokens, .top_k = top_k}, allowed, gpu)
                    ? bytes_of(GemmKernel::kGroupedFp8, tokens)
                    : 0});
  chosen.defers_norms = static_cast<GemmKernel>(chosen.kernel) == GemmKernel::kGemv &&
                        path == Path::kFused && call.dtype != DType::kFloat16 &&
                        tokens <= DeferredNorm::kMaxTokens && !spec.gate.is_permuted() &&
                        spec.hidden_size() <= kMaxDeferredColumns;
  return chosen;
}

CallPlan plan(const MatrixSpec& spec, const ExpertCall& call, const OpContext& context,
              const Gpu& gpu) {
  CallPlan chosen = choose_kernel({&spec, 1}, call, context.exact(), gpu);
  chosen.workspace_bytes = sort_bytes(call.routing.pairs());
  return chosen;
}

void launch(const ExpertBank& weights, const ExpertCall& call, const CallPlan& plan,
            const OpContext& context, const Gpu& gpu) {
  const Launcher launcher{gpu, context.stream};
  const GluWorkspace workspace(context.workspace, weights.spec(), call, plan.path,
                               static_cast<GemmKernel>(plan.kernel));
  const bool has_gate = weights.activation.has_gate();
  GemmSequence gemms(weights.spec().matrices(), call, plan, workspace.sort, launcher);
  const GemmInput x = input_of(call, weights.gate.spec);
  GemmParams down{.x = {.data = workspace.activations.data,
                        .stride = Layout(weights.gate.spec).padded_n(),
                        .is_intermediate = true,
                        .exponents = workspace.activations.exponents,
                        .largest = workspace.activations.largest},
                  .epilogue = down_epilogue(call, plan),
                  .intermediate = workspace.results,
                  .floats = static_cast<float*>(workspace.results.data),
                  .y = call.y,
                  .norms = {.output = call.norms.output}};
  GemmParams gate_up{.x = x,
                     .epilogue = has_gate ? Epilogue::kActivate : Epilogue::kSquareRelu,
                     .activation = weights.activation,
                     .intermediate = workspace.activations,
                     .norms = {.input = call.norms.input}};
  const Routing& routing = call.routing;
  if (static_cast<GemmKernel>(plan.kernel) == GemmKernel::kGroupedFp8) {
    // A row's scale needs the whole row, so the two GEMMs cannot run back to back.
    gate_up.x = quantized(launcher, weights.gate, x, call.dtype,
                          call.x_per_pair ? routing.pairs() : routing.tokens, workspace.fp8_x);
    gemms.launch(gemms.tile(gate_up, weights.gate, &weights.up));
    down.x = quantized(launcher, weights.down, down.x, workspace.activation_type, routing.pairs(),
                       workspace.fp8_activations);
    gemms.launch(gemms.tile(down, weights.down));
  } else if (plan.path == Path::kFused) {
    const auto first = gemms.tile(gate_up, weights.gate, &weights.up);
    gemms.launch(first, gemms.tile(down, weights.down));
  } else {
    GemmInput up_x = x;
    if (call.up_x != nullptr) up_x.data = call.up_x;
    gemms.launch(gemms.tile({.x = x, .epilogue = Epilogue::kStoreFloat32, .floats = workspace.gate},
                            weights.gate));
    if (has_gate) {
      gemms.launch(gemms.tile(
          {.x = up_x, .epilogue = Epilogue::kStoreFloat32, .floats = workspace.up}, weights.up));
    }
    launch_activate(launcher,
                    {weights.activation, workspace.gate, workspace.up, workspace.activations,
                     call.routing.pairs(), down.x.stride},
                    call.dtype);
    gemms.launch(gemms.tile(down, weights.down));
  }
  if (down.epilogue == Epilogue::kStore || down.epilogue == Epilogue::kScaleAndSum) return;
  const Layout layout(weights.down.spec);
  launch_sum(launcher,
             {.rows = workspace.results,
              .row_type = workspace.result_type,
              .tokens = routing.scores == nullptr ? routing.pairs() : routing.tokens,
              .top_k = routing.scores == nullptr ? 1 : routing.top_k,
              .columns = layout.n,
              .stride = layout.padded_n(),
              .y = call.y},
             call.dtype);
}

void launch(const PackedMatrix& weights, const ExpertCall& call, const CallPlan& plan,
            const OpContext& context, const Gpu& gpu) {
  launch_projection(weights, call, plan, Epilogue::kStore, context, gpu);
}

std::size_t workspace_of(const Gemm& op, const Gpu& /*gpu*/) { return sort_bytes(op.tokens); }

void launch(const Gemm& op, const OpContext& context, const Gpu& gpu) {
  const MatrixSpec& spec = op.weights.spec;
  const ExpertCall call = op.call();
  const DenseKernel kernel = choose_dense_kernel(op, context.batch_invariant, gpu);
  if (kernel != DenseKernel::kSkinny) {
    OpContext own = context;
    // Under batch invariance, `choose_kernel` always takes `stream`.
    own.batch_invariant = kernel == DenseKernel::kStream;
    launch_projection(op.weights, call, plan(spec, call, own, gpu),
                      op.y_type == op.dtype ? Epilogue::kStore : Epilogue::kStoreFloat32, context,
                      gpu, op.shares_input);
    return;
  }
  const Layout layout(spec);
  const SkinnyLaunch tiled = tile_skinny(layout, op.tokens, op.dtype, gpu);
  if (tiled.is_wide) expect_none(op.norms);
  const GemmKernels kernels = kernels_for(spec.format, op.dtype);
  Launcher{gpu, context.stream}(tiled.is_wide ? kernels.skinny_wide : kernels.skinny_narrow,
                                tiled.grid,
                                {layout, WeightParts(op.weights), input_of(call, spec), op.tokens,
                                 op.y, op.y_type, tiled.tile_m, tiled.tiling, op.norms});
}

std::size_t workspace_of(const UnpackedGemm& op, const Gpu& /*gpu*/) {
  return UnpackedWorkspace(nullptr, op).arena.used();
}

void launch(const UnpackedGemm& op, const OpContext& context, const Gpu& gpu) {
  const MatrixSpec& spec = op.spec;
  const Launcher launcher{gpu, context.stream};
  const UnpackedWorkspace workspace(context.workspace, op);
  const GemmKernels kernels = kernels_for(spec.format, op.dtype);
  UnpackedParams params{
      .op = op,
      .sorted = workspace.sort.sorted,
      .x = {.data = op.x,
            .stride = static_cast<int>(spec.columns),
            .vectorized = is_aligned(op.x, 16)},
      .group_shift = std::countr_zero(static_cast<unsigned>(spec.format.group_size)),
      .wide_codes = is_aligned(op.weights.codes, 16) && spec.row_bytes() % 16 == 0};
  for (int left = op.rows; left > 0; left -= workspace.chunk_rows) {
    const int rows = std::min(left, workspace.chunk_rows);
    const UnpackedLaunch tiled = tile_unpacked(spec, rows, op.dtype, gpu);
    params.first_row = op.rows - left;
    params.stage = tiled.stage;
    if (tiled.tile_m > 0) {
      const Routing routing{.ids = {workspace.ids},
                            .tokens = rows,
                            .top_k = 1,
                            .experts = static_cast<int>(spec.experts)};
      launch_list_experts(launcher, op.broadcast, params.first_row, rows, workspace.ids);
      launch_sort(launcher, {.routing = routing, .sorted = params.sorted, .tile_m = tiled.tile_m});
    }
    launcher(tiled.tile_m > 0 ? kernels.unpacked_grouped : kernels.unpacked_gemv, tiled.grid,
             params);
  }
}

void prepare_experts(const Format& format, const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) {
    const GemmKernels kernels = kernels_for(format, dtype);
    if (kernels.gemv == nullptr) continue;
    prepare(kernels.gemv, gpu);
    prepare(kernels.skinny_narrow, gpu);
    prepare(kernels.skinny_wide, gpu);
    prepare(kernels.grouped_mma, gpu);
    if (kernels.prefill_mma != nullptr) prepare(kernels.prefill_mma, gpu);
    if (gpu.has_wgmma && kernels.grouped_wgmma != nullptr)
      prepare(grouped_kernel(GemmKernel::kGroupedWgmma, format, dtype), gpu);
  }
  if (gpu.has_wgmma && fp8_group_size(format) != 0)
    prepare(grouped_kernel(GemmKernel::kGroupedFp8, format, DType::kBFloat16), gpu);
  prepare_moe(gpu);
  prepare_top_k(gpu);
  prepare_rows(gpu);
}

}  // namespace switchglu::cuda
