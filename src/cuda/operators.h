#pragma once

// The host's side of every kernel. The back end has made the device current.

#include <cstddef>

#include "cuda/params.h"
#include "cuda/runtime.h"
#include "ops/backend.h"
#include "ops/row_operator.h"

namespace switchglu::cuda {

#ifdef SWITCHGLU_WITH_WGMMA
inline constexpr bool kBuiltWithWgmma = true;
#else
inline constexpr bool kBuiltWithWgmma = false;
#endif

// The experts, in gemm/launch.cpp.

CallPlan plan(const GluSpec& spec, Path path, const ExpertCall& call, const OpContext& context,
              const Gpu& gpu);
CallPlan plan(const MatrixSpec& spec, const ExpertCall& call, const OpContext& context,
              const Gpu& gpu);
void launch(const ExpertBank& weights, const ExpertCall& call, const CallPlan& plan,
            const OpContext& context, const Gpu& gpu);
void launch(const PackedMatrix& weights, const ExpertCall& call, const CallPlan& plan,
            const OpContext& context, const Gpu& gpu);

// The operators.

void launch(const Add& op, const OpContext& context, const Gpu& gpu);
void launch(const AddHostResults& op, const OpContext& context, const Gpu& gpu);
void launch(const Argsort& op, const OpContext& context, const Gpu& gpu);
void launch(const Attention& op, const OpContext& context, const Gpu& gpu);
void launch(const Dequantize& op, const OpContext& context, const Gpu& gpu);
void launch(const Embedding& op, const OpContext& context, const Gpu& gpu);
void launch(const FetchExperts& op, const OpContext& context, const Gpu& gpu);
void launch(const GatedActivation& op, const OpContext& context, const Gpu& gpu);
void launch(const GatedDeltaRule& op, const OpContext& context, const Gpu& gpu);
void launch(const GatherColumns& op, const OpContext& context, const Gpu& gpu);
void launch(const GatherRows& op, const OpContext& context, const Gpu& gpu);
void launch(const Gemm& op, const OpContext& context, const Gpu& gpu);
void launch(const GemvChain& op, const OpContext& context, const Gpu& gpu);
void launch(const ListExperts& op, const OpContext& context, const Gpu& gpu);
void launch(const LogProbs& op, const OpContext& context, const Gpu& gpu);
void launch(const Penalties& op, const OpContext& context, const Gpu& gpu);
void launch(const PlaceExperts& op, const OpContext& context, const Gpu& gpu);
void launch(const Quantize& op, const OpContext& context, const Gpu& gpu);
void launch(const Sample& op, const OpContext& context, const Gpu& gpu);
void launch(const SelectKeys& op, const OpContext& context, const Gpu& gpu);
void launch(const TopK& op, const OpContext& context, const Gpu& gpu);
void launch(const UnpackedGemm& op, const OpContext& context, const Gpu& gpu);
template <RowOperator Op>
void launch(const Op& op, const OpContext& context, const Gpu& gpu);

// The others need no workspace.
std::size_t workspace_of(const Argsort& op, const Gpu& gpu);
std::size_t workspace_of(const Attention& op, const Gpu& gpu);
std::size_t workspace_of(const GatedDeltaRule& op, const Gpu& gpu);
std::size_t workspace_of(const Gemm& op, const Gpu& gpu);
std::size_t workspace_of(const SelectKeys& op, const Gpu& gpu);
std::size_t workspace_of(const UnpackedGemm& op, const Gpu& gpu);

// The kernels around the experts' GEMMs, in ops/moe.cu.

struct SortParams {
  Routing routing;
  SortedRouting sorted;
  int tile_m = 0;
  void* zeros = nullptr;  ///< counters to clear
  int zero_bytes = 0;     ///< a multiple of 16
};

/// The unfused path's activation.
struct ActivateParams {
  Activation activation;
  const float* gate = nullptr;
  const float* up = nullptr;
  Intermediate intermediate;
  int rows = 0;
  int stride = 0;
};

/// Adds each token's `top_k` rows, as vLLM's `moe_sum` does.
struct SumParams {
  Intermediate rows;  ///< [pairs, stride]
  DType row_type = DType::kFloat32;
  int tokens = 0;
  int top_k = 0;
  int columns = 0;
  int stride = 0;
  void* y = nullptr;
};

/// Quantizes each row to E4M3 under a power of two, in the order of columns of dequant/fp8.cuh.
struct Fp8RowsParams {
  GemmInput x;  ///< whose stride is a multiple of 16
  int rows = 0;
  E4M3* y = nullptr;
  int* exponents = nullptr;
  bool interleaves = false;  ///< for `Fp8Passthrough`
};

void launch_fp8_rows(const Launcher& launch, const Fp8RowsParams& params, DType dtype);
void launch_sort(const Launcher& launch, const SortParams& sort);
void launch_activate(const Launcher& launch, const ActivateParams& activate, DType dtype);
void launch_sum(const Launcher& launch, const SumParams& sum, DType dtype);
/// Writes the expert of each of `rows` rows from `first_row` on, for the sort.
void launch_list_experts(const Launcher& launch, const Broadcast& broadcast, int first_row,
                         int rows, int* experts);

// These call `prepare` for every kernel that a layer's call, or a model's step, may launch.

void prepare_experts(const Format& format, const Gpu& gpu);
void prepare_moe(const Gpu& gpu);
void prepare_rows(const Gpu& gpu);
void prepare_top_k(const Gpu& gpu);
void prepare_decoder(const Gpu& gpu);
void prepare_attention(const Gpu& gpu);
void prepare_chain(const Gpu& gpu);
void prepare_indexer(const Gpu& gpu);
void prepare_delta_rule(const Gpu& gpu);
void prepare_row_operators(const Gpu& gpu);
void prepare_offload(const Gpu& gpu);

// Loading, in pack.cu. See `Backend`. These run on the default stream.

void convert(const Conversion& conversion);
void pack(const MatrixSpec& spec, std::span<const OwnedMatrix> experts, std::byte* out,
          std::int64_t slot_bytes);
OwnedMatrix unpack(const MatrixSpec& spec, const std::byte* packed);

/// Returns the compute capability, such as 90, that the kernels run as on the current device, or 0
/// if this build has none that it can run.
int compiled_architecture();

}  // namespace switchglu::cuda
