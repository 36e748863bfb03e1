#pragma once

// A consumer warp's registers in the prefill kernels: the accumulators of two N-tiles by an
// M-tile's tokens, and what dequantizes those N-tiles' weights into MMA fragments.

#include <cstdint>
#include <type_traits>

#include "cuda/dequant/dequantizer.cuh"
#include "cuda/dequant/fp8.cuh"
#include "cuda/gemm/epilogue.cuh"

namespace switchglu::cuda {

template <class Config>
constexpr auto choose_dequantizer() {
  using std::type_identity;
  if constexpr (Config::kHasExactFp8) {
    return type_identity<Fp8Passthrough<Config>>{};
  } else if constexpr (Config::kIsFp8) {
    return type_identity<Fp8Requantizer<Config>>{};
  } else if constexpr (Config::kIsSymmetric) {
    return type_identity<SymmetricDequantizer<Config>>{};
  } else if constexpr (Config::kLoadsZeroPoints) {
    return type_identity<ZeroPointDequantizer<Config>>{};
  } else if constexpr (Config::Codec::kHasSuperBlocks ||
                       Config::Codec::Code::kFamily == CodeFamily::kTable) {
    return type_identity<CenteredDequantizer<Config>>{};
  } else if constexpr (Config::Codec::kIsScaled && Config::kMagnitudeType == DType::kFloat32 &&
                       Config::Codec::Code::kFamily == CodeFamily::kMiniFloat) {
    return type_identity<SplitScaleDequantizer<Config>>{};
  } else {
    return type_identity<Dequantizer<Config>>{};
  }
}
template <class Config>
using DequantizerFor = typename decltype(choose_dequantizer<Config>())::type;

/// Each width of a prefill kernel is a main loop of its own, so only these formats have them all.
template <class Config>
inline constexpr bool kIsCommon = Config::kIsFp8 || (Config::kBits == 4 && Config::kIsSpecialized);

/// It loads `kSubtiles` subtiles from shared memory at once.
template <class Config, int kTileM, int kSubtiles = 1>
class WarpTile {
  using Scales = ScaleFragment<Config, typename DequantizerFor<Config>::Scales, kWarpNTiles,
                               kSubtiles * kSubtileK / Config::kScaleK>;
  static constexpr int kBatchTokens = 16;

 public:
  /// The codes and scales of some columns of both N-tiles.
  struct Weights {
    Scales scales;
    std::uint32_t codes[kWarpNTiles][kSubtiles * Config::kWords];
  };

  float accumulators[kWarpNTiles][kTileM / 2];  ///< set only as far as the main loop is wide

  /// Two GEMMs in one launch have one format, so the `first` one's stages serve both.
  __device__ WarpTile(const GemmParams& first, const WorkTile& tile, int warp)
      : k_tile_(Config::k_tile(first.layout)),
        weights_start_(first.tiling.weights_start + warp * kWarpNTiles * k_tile_.bytes),
        count_(tile.count),
        dequantizers_{DequantizerFor<Config>(row_exponents(tile, warp, 0)),
                      DequantizerFor<Config>(row_exponents(tile, warp, 1))} {}

  template <int kTokens>
  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kWarpNTiles * kTokens / 2; ++i) accumulators[i % 2][i / 2] = 0;
  }

  /// Keeps the compiler from moving work on the accumulators past this point.
  template <int kTokens>
  __device__ __forceinline__ void fence() {
#pragma unroll
    for (int i = 0; i < kWarpNTiles * kTokens / 2; ++i)
      ptx::fence_operand(accumulators[i % 2][i / 2]);
  }

  /// Loads a stage's weights from subtile number `first` on.
  __device__ __forceinline__ Weights load(std::uint32_t stage, int first) const {
    const std::uint32_t k_tiles = stage + weights_start_;
    Weights weights{Scales(k_tile_, k_tiles, k_tile_.bytes, first * kSubtileK / Config::kScaleK),
                    {}};
#pragma unroll
    for (int i = 0; i < kSubtiles * kWarpNTiles; ++i) {
      const int n_tile = i % kWarpNTiles;
      const int subtile = i / kWarpNTiles;
      load_codes<typename Config::Codec>(weights.codes[n_tile] + subtile * Config::kWords, k_tile_,
                                         k_tiles + n_tile * k_tile_.bytes, first + subtile);
    }
    return weights;
  }

  /// Returns the A fragment of the weights' MMA number `mma`.
  __device__ __forceinline__ uint4 fragment(const Weights& weights, int n_tile, int mma) const {
    return dequantizers_[n_tile].fragment(weights.scales, n_tile, weights.codes[n_tile], mma);
  }

  /// Takes the accumulators to the scales of the weights' K-tile. See `Fp8Passthrough`.
  template <int kTokens>
  __device__ __forceinline__ void change_scales(const Weights& weights) {
#pragma unroll
    for (int n_tile = 0; n_tile < kWarpNTiles; ++n_tile) {
      const float2 factors = dequantizers_[n_tile].change_scales(weights.scales.scales[n_tile][0]);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i)
        accumulators[n_tile][i] *= i % 4 < 2 ? factors.x : factors.y;
    }
  }

  // `WarpEpilogue` reads the accumulators 16 tokens at a time, through these.

  static constexpr int kBatchMmas = kBatchTokens / kMmaTokens;
  static constexpr bool kIsPrefill = true;
  static constexpr bool kScalesInputs = Config::kIsFp8;

  /// Returns the factors that dequantizing left out of this lane's rows, to stay in range.
  __device__ float2 row_scales(int n_tile) const { return dequantizers_[n_tile].row_scales(); }

  /// Only the `kHot` path, which nearly every tile takes, is unrolled.
  template <bool kHot, class Finish>
  __device__ __forceinline__ void for_each_batch(const Finish& finish) const {
    if constexpr (kHot && kIsCommon<Config>) {
#pragma unroll
      for (int first = 0; first < kTileM; first += kBatchTokens) {
        if (first >= count_) break;
        finish(first, [&](int n_tile, int i) { return accumulators[n_tile][first / 2 + i]; });
      }
    } else {
#pragma unroll 1
      for (int first = 0; first < count_; first += kBatchTokens) {
        Batch batch;
        select_batch(first, batch);
        finish(first, [&](int n_tile, int i) { return batch[n_tile][i]; });
      }
    }
  }

 private:
  using Batch = float[kWarpNTiles][kBatchTokens / 2];

  /// Returns the bounds on the scales of this lane's two rows, which loading has measured.
  __device__ static char2 row_exponents(const WorkTile& tile, int warp, int n_tile) {
    const auto* rows =
        reinterpret_cast<const char2*>(tile.row_exponents + warp * kWarpNTiles + n_tile);
    return rows[lane_index() / 4];
  }

  /// Registers cannot be indexed, so a loop that is not unrolled selects its batch by branching.
  template <int kFirst = 0>
  __device__ __forceinline__ void select_batch(int first, Batch& batch) const {
    if constexpr (kFirst + kBatchTokens < kTileM) {
      if (first != kFirst) return select_batch<kFirst + kBatchTokens>(first, batch);
    }
#pragma unroll
    for (int i = 0; i < kBatchTokens; ++i) {
      ptx::fence_operand(batch[i % 2][i / 2] = accumulators[i % 2][(kFirst + i) / 2]);
    }
  }

  const KTileLayout k_tile_;
  const int weights_start_;  ///< of this warp's two K-tiles in a stage
  const int count_;
  DequantizerFor<Config> dequantizers_[kWarpNTiles];
};

}  // namespace switchglu::cuda
