#pragma once

// One warp's share of a prefill tile: two strips, which it dequantizes while the MMAs before run.
// The MMA is as wide as the job, to the next 16 tokens.
//
// Everything here is inlined by force: an MMA cannot stay in flight in a kernel that makes calls.

#include "cuda/dequantize.cuh"
#include "cuda/fetcher.cuh"
#include "cuda/share_epilogue.cuh"
#include "cuda/wgmma.cuh"

namespace switchglu::cuda {

/// Tokens lie in a stage eight by eight, with each run of the eight swizzled as the MMA reads it.
template <class V>
struct PrefillStaging {
  static constexpr int kWarps = kPrefillWarps;
  static constexpr int kBatch = kPrefillTokens / 3;
  static constexpr int kRunPitch = kTokenTile * kRunBytes;
  static constexpr int kEightPitch = tiles_per_slab(V::kBits) * kRunPitch;

  __device__ static int slabs(const Tiling& /*tiling*/) { return 1; }
  __device__ static int piece_at(const Tiling& /*tiling*/, unsigned token, unsigned piece) {
    return token / kTokenTile * kEightPitch + token % kTokenTile * kRunBytes +
           (piece ^ token % kTokenTile) * 16;
  }
};

template <class V>
class PrefillShare {
  using X = typename V::X;
  using Staging = PrefillStaging<V>;
  static constexpr int kTileSteps = kTileColumns / V::kStep;
  static constexpr int kBatch = 2;  ///< MMAs of each strip that are dequantized and issued together
  /// Each width of MMA is a loop of its own, so only the common formats have them all.
  static constexpr bool kIsCommon = V::kBits == 4 && V::kIsFixed;
  static constexpr int kWidthStep = (kIsCommon ? 1 : 3) * kPrefillGranule;
  /// With more tokens than this, the second warpgroup starts a tile one stage behind the first, so
  /// that one's epilogue hides behind the other's MMAs.
  static constexpr int kStaggeredTokens = 64;

 public:
  static constexpr int kTiles = kPrefillGranule / kTokenTile;
  static constexpr bool kRounds = true;

  /// The warpgroups keep their distance at the numbered barrier `turnstile`.
  __device__ PrefillShare(const Chain& chain, const Assignment& tile, int warp, int turnstile)
      : product_(chain.products[tile.link]),
        slab_(V::slab(chain.products[0].layout)),
        slabs_at_(chain.products[0].tiling.slabs_at + warp * kWarpStrips * slab_.bytes),
        tile_(tile),
        warp_(warp),
        turnstile_(turnstile),
        rows_{Dequantizer<V>(ranges(0)), Dequantizer<V>(ranges(1))} {}

  __device__ __forceinline__ void run(Ring& ring) {
    const int first_share = tile_.column * kPrefillWarps;
    const auto has_work = [&](int group) {
      return warp_strip(product_, first_share + group * kGroupWarps, 0) < product_.layout.strips;
    };
    ShareEpilogue<X, PrefillShare> epilogue(product_, tile_, first_share + warp_);
    if (tile_.expert == Routing::kNoExpert) {
      clear<kPrefillTokens>();
    } else if (has_work(warp_ / kGroupWarps)) {
      const bool staggers = tile_.count > kStaggeredTokens && has_work(1);
      if (staggers && warp_ >= kGroupWarps) ptx::meet(turnstile_, kPrefillWarps * kWarpSize);
      multiply(ring, staggers && warp_ < kGroupWarps);
    } else {
      for (int slab = 0; slab < product_.layout.slabs; ++slab) ring.release(ring.next());
    }
    epilogue.run(*this);
  }

  __device__ float2 gains(int strip) const { return rows_[strip].gains(); }

  template <bool kHot, class Finish>
  __device__ __forceinline__ void for_each_batch(const Finish& finish) const {
    if constexpr (kHot && kIsCommon) {
#pragma unroll
      for (int first = 0; first < kPrefillTokens; first += kPrefillGranule) {
        if (first >= tile_.count) break;
        finish(first, [&](int strip, int i) { return sums_[strip][first / 2 + i]; });
      }
    } else {
#pragma unroll 1
      for (int first = 0; first < tile_.count; first += kPrefillGranule) {
        Granule sums;
        pick(first, sums);
        finish(first, [&](int strip, int i) { return sums[strip][i]; });
      }
    }
  }

 private:
  using Granule = float[kWarpStrips][kPrefillGranule / 2];

  __device__ char2 ranges(int strip) const {
    const auto* rows = reinterpret_cast<const char2*>(tile_.ranges + warp_ * kWarpStrips + strip);
    return rows[lane_index() / 4];
  }

  template <int kTokens>
  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kWarpStrips * kTokens / 2; ++i) sums_[i % 2][i / 2] = 0;
  }

  template <int kTokens = kWidthStep>
  __device__ __forceinline__ void multiply(Ring& ring, bool leads) {
    if constexpr (kTokens < kPrefillTokens) {
      if (tile_.count > kTokens) return multiply<kTokens + kWidthStep>(ring, leads);
    }
    clear<kTokens>();
#pragma unroll 1
    for (int left = product_.layout.slabs; left > 0; --left, leads = false) {
      const Stage stage = ring.next();
#pragma unroll
      for (int tile = 0; tile < tiles_per_slab(V::kBits); ++tile) {
        multiply_tile<kTokens>(stage.data, tile);
      }
      if (kTokens > kStaggeredTokens && leads) ptx::pass(turnstile_, kPrefillWarps * kWarpSize);
      // An MMA in flight across the loop's edge would tie its operands' registers up for the whole
      // kernel, once for each width. The other warpgroup keeps the tensor cores busy meanwhile.
      ptx::wgmma_wait<0>();
      ring.release(stage);
    }
#pragma unroll
    for (int i = 0; i < kWarpStrips * kTokens / 2; ++i) ptx::pin(sums_[i % 2][i / 2]);
  }

  /// Leaves its last batch of MMAs running.
  template <int kTokens>
  __device__ __forceinline__ void multiply_tile(std::uint32_t stage, int tile) {
    const std::uint32_t slabs = stage + slabs_at_;
    const Groups<V, typename Dequantizer<V>::Scales, kWarpStrips, kTileSteps> groups(
        slab_, slabs, slab_.bytes, tile * kTileSteps);
    std::uint32_t words[kWarpStrips][V::kBits];
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      load_words(words[strip],
                 slabs + strip * slab_.bytes + slab_.tiles_at + tile * tile_bytes(V::kBits));
    }
    const std::uint64_t tokens =
        ptx::swizzled_rows(stage + tile * Staging::kRunPitch, Staging::kEightPitch);
#pragma unroll
    for (int first = 0; first < kTileColumns / 16; first += kBatch) {
      uint4 weights[kBatch][kWarpStrips];
#pragma unroll
      for (int i = 0; i < kBatch * kWarpStrips; ++i) {
        const int mma = first + i / kWarpStrips;
        const int strip = i % kWarpStrips;
        const int step = mma * 16 / V::kStep;
        const auto group =
            rows_[strip].group(groups.scales[strip][step], groups.offsets[strip][step]);
        uint4& out = weights[mma - first][strip];
        out = Dequantizer<V>::operand(group, words[strip], mma);
        ptx::pin(out.x), ptx::pin(out.y), ptx::pin(out.z), ptx::pin(out.w);
      }
      ptx::wgmma_begin();
#pragma unroll
      for (int i = 0; i < kBatch * kWarpStrips; ++i) {
        ptx::wgmma<X, kTokens>(sums_[i % kWarpStrips], weights[i / kWarpStrips][i % kWarpStrips],
                               tokens + 2 * (first + i / kWarpStrips));
      }
      ptx::wgmma_end();
      ptx::wgmma_wait<1>();
    }
  }

  /// Registers cannot be indexed, so a loop that is not unrolled picks its sums by branching.
  template <int kFirst = 0>
  __device__ __forceinline__ void pick(int first, Granule& picked) const {
    if constexpr (kFirst + kPrefillGranule < kPrefillTokens) {
      if (first != kFirst) return pick<kFirst + kPrefillGranule>(first, picked);
    }
#pragma unroll
    for (int i = 0; i < kPrefillGranule; ++i) {
      ptx::pin(picked[i % 2][i / 2] = sums_[i % 2][(kFirst + i) / 2]);
    }
  }

  const Product& product_;
  const Slab slab_;
  const int slabs_at_;
  const Assignment& tile_;
  const int warp_;
  const int turnstile_;
  const Dequantizer<V> rows_[kWarpStrips];
  float sums_[kWarpStrips][kPrefillTokens / 2];  ///< only as many as the MMA is wide are set
};

}  // namespace switchglu::cuda
