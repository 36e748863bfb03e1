#pragma once

// The product for prefill, on Hopper's warpgroup MMA.
//
// One block stays on each multiprocessor and takes tiles in turn. A tile is one job, up to 144
// pairs of one expert, by 16 strips: eight of gate with the same eight of up, or 16 of one matrix.
//
//   a stage:  | tokens, swizzled | 16 slabs |
//
// One warpgroup gathers the tokens and copies the slabs. In the two that consume them, a warp owns
// two strips, which it dequantizes in registers while the MMAs before run.
//
// The MMA is as wide as the job, to the next 16 tokens. The two consumers drift apart, so that
// one's epilogue hides behind the other's MMAs. Results are written in the order of the sorted
// pairs, which lets the next product read them as they lie.

// Everything here is inlined by force: an MMA cannot stay in flight in a kernel that makes calls.

#include "cuda/dequantize.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/groups.cuh"
#include "cuda/ring.cuh"
#include "cuda/variant.cuh"
#include "cuda/wgmma.cuh"

namespace switchglu::cuda {

inline constexpr int kGroupWarps = 4;

/// Bytes of the tokens' share of one tile of columns, and of one stage.
inline constexpr int kTokenPanelBytes = kPrefillTokens * kTileColumns * 2;
template <class V>
inline constexpr int kTokenBytes = tiles_per_slab(V::kBits) * kTokenPanelBytes;

struct PrefillTile {
  Job job;
  int first_share;  ///< the first consumer warp's
};

/// Calls `visit(tile)` for each of this block's.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const Product& product, const Visit& visit) {
  const unsigned columns = product.tiling.columns;
  const unsigned tiles = columns * uniform(*product.schedule.job_count);
  for (unsigned index = blockIdx.x; index < tiles; index += gridDim.x) {
    visit(PrefillTile{uniform(product.schedule.jobs[index / columns]),
                      static_cast<int>(index % columns) * kPrefillWarps});
  }
}

template <class V>
__device__ __forceinline__ void produce(const Product& product, const PrefillTile& tile, Ring& ring,
                                        int warp) {
  using X = typename V::X;
  constexpr int kPieces = V::kSlabColumns / 8;  // of 16 bytes, in a row
  constexpr int kRowsAtOnce = kGroupWarps * kWarpSize / kPieces;
  constexpr int kRows = kPrefillTokens / kRowsAtOnce;
  constexpr int kStrips = kPrefillWarps * kPrefillStrips / kGroupWarps;
  const Layout& layout = product.layout;
  const Input& x = product.x;
  const Job& job = tile.job;

  const std::byte* strips[kStrips];
#pragma unroll
  for (int i = 0; i < kStrips; ++i) {
    const int index = warp * kStrips + i;
    const int strip =
        min(warp_strip(product, tile.first_share + index / kPrefillStrips, i % kPrefillStrips),
            layout.strips - 1);
    strips[i] = product.matrices[i % kPrefillStrips].strips + layout.strip_at(job.expert, strip);
  }

  const int piece = threadIdx.x % kPieces;
  const int first_token = threadIdx.x % (kGroupWarps * kWarpSize) / kPieces;
  const int piece_at =
      piece / 8 * kTokenPanelBytes + first_token * 128 + (piece ^ first_token) % 8 * 16;
  unsigned rows[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int place = job.first + min(first_token + i * kRowsAtOnce, job.count - 1);
    rows[i] =
        x.sorted ? place : static_cast<unsigned>(product.schedule.pairs[place]) / x.pairs_per_row;
  }

  for (int slab = 0; slab < layout.slabs; ++slab) {
    const Stage stage = ring.next_free();
    fetch_slabs<V>(stage, kTokenBytes<V> + warp * kStrips * V::slab(layout).bytes, product, strips,
                   slab, 1);
    fetch_pieces<X>(stage, x, [&](const auto& copy) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (first_token + i * kRowsAtOnce >= job.count) break;
        copy(
            stage.data + piece_at + i * kRowsAtOnce * 128,
            static_cast<const X*>(x.data) + std::uint64_t{rows[i]} * static_cast<unsigned>(x.pitch),
            slab * V::kSlabColumns + piece * 8);
      }
    });
  }
}

/// One warp's share of a tile whose job has at most `kTokens` pairs.
template <class V, int kTokens>
class PrefillConsumer {
  using X = typename V::X;
  using Granule = float[kPrefillStrips][kPrefillGranule / kTokenTile][4];
  static constexpr int kTileSteps = kTileColumns / V::kStep;
  static constexpr int kBatch = 2;  ///< MMAs of each strip that are dequantized and issued together

 public:
  __device__ PrefillConsumer(const Product& product, const PrefillTile& tile, int warp)
      : product_(product), layout_(product.layout), tile_(tile), warp_(warp) {}

  __device__ __forceinline__ void run(Ring& ring) {
    if (tile_.job.expert != Routing::kNoExpert) multiply(ring);
    finish();
  }

 private:
  __device__ __forceinline__ void multiply(Ring& ring) {
#pragma unroll 1
    for (int slab = 0; slab < layout_.slabs; ++slab) {
      const Stage stage = ring.next();
      ptx::publish_shared();
      const std::uint32_t slabs =
          stage.data + kTokenBytes<V> + warp_ * kPrefillStrips * slab_.bytes;
#pragma unroll
      for (int tile = 0; tile < tiles_per_slab(V::kBits); ++tile) {
        multiply_tile(slabs, tile, stage.data + tile * kTokenPanelBytes);
      }
      // An MMA in flight across the loop's edge would tie its operands' registers up for the whole
      // kernel, once for each width. The other consumer keeps the tensor cores busy meanwhile.
      ptx::wgmma_wait<0>();
      ring.release(stage);
    }
#pragma unroll
    for (int i = 0; i < kPrefillStrips * kTokens / 2; ++i) ptx::pin(sums_[i % 2][i / 2]);
  }

  /// Leaves its last batch of MMAs running.
  __device__ __forceinline__ void multiply_tile(std::uint32_t slabs, int tile,
                                                std::uint32_t tokens) {
    const Groups<V, kPrefillStrips, kTileSteps> groups(slab_, slabs, slab_.bytes,
                                                       tile * kTileSteps);
    std::uint32_t words[kPrefillStrips][V::kBits];
#pragma unroll
    for (int strip = 0; strip < kPrefillStrips; ++strip) {
      load_words(words[strip],
                 slabs + strip * slab_.bytes + slab_.tiles_at + tile * tile_bytes(V::kBits));
    }
#pragma unroll
    for (int first = 0; first < kTileColumns / 16; first += kBatch) {
      uint4 weights[kBatch][kPrefillStrips];
#pragma unroll
      for (int i = 0; i < kBatch * kPrefillStrips; ++i) {
        const int mma = first + i / kPrefillStrips;
        const int strip = i % kPrefillStrips;
        const float2 scale = groups.scales[strip][mma * 16 / V::kStep];
        const float2 offset = groups.offsets[strip][mma * 16 / V::kStep];
        const Dequantizer<V> even(scale.x, offset.x), odd(scale.y, offset.y);
        uint4& out = weights[mma - first][strip];
        out = {even.couple(words[strip], 4 * mma), odd.couple(words[strip], 4 * mma + 1),
               even.couple(words[strip], 4 * mma + 2), odd.couple(words[strip], 4 * mma + 3)};
        ptx::pin(out.x), ptx::pin(out.y), ptx::pin(out.z), ptx::pin(out.w);
      }
      ptx::wgmma_begin();
#pragma unroll
      for (int i = 0; i < kBatch * kPrefillStrips; ++i) {
        ptx::wgmma<X, kTokens>(sums_[i % kPrefillStrips],
                               weights[i / kPrefillStrips][i % kPrefillStrips],
                               ptx::swizzled_rows(tokens) + 2 * (first + i / kPrefillStrips));
      }
      ptx::wgmma_end();
      ptx::wgmma_wait<1>();
    }
  }

  /// Registers cannot be indexed, so a loop that is not unrolled picks its sums by branching.
  template <int kFirst = 0>
  __device__ __forceinline__ void pick(int first, Granule& picked) const {
    if constexpr (kFirst + kPrefillGranule < kTokens) {
      if (first != kFirst) return pick<kFirst + kPrefillGranule>(first, picked);
    }
#pragma unroll
    for (int i = 0; i < kPrefillGranule; ++i) {
      ptx::pin(picked[i % 2][i / 8][i / 2 % 4] = sums_[i % 2][(kFirst + i) / 2]);
    }
  }

  __device__ __forceinline__ void finish() const {
    const Job& job = tile_.job;
    const StripPair strips(product_, job.expert, tile_.first_share + warp_);
#pragma unroll 1
    for (int first = 0; first < job.count; first += kPrefillGranule) {
      Granule sums;
      pick(first, sums);
      finish_strips<X>(product_, strips, sums, job.count - first, [&](int token) {
        const int place = job.first + first + token;
        const bool unsorts = product_.epilogue == Epilogue::kStore;
        return Destination{unsorts ? product_.schedule.pairs[place] : place,
                           row_exponent<X>(product_.x, place), 1};
      });
    }
  }

  const Product& product_;
  const Layout& layout_;
  const Slab slab_ = V::slab(layout_);
  const PrefillTile& tile_;
  const int warp_;
  float sums_[kPrefillStrips][kTokens / 2] = {};
};

/// Each width of MMA is a loop of its own, so only the common formats have them all.
template <class V>
inline constexpr int kWidthStep = (V::kBits == 4 && V::kIsFixed ? 1 : 3) * kPrefillGranule;

template <class V, int kTokens = kWidthStep<V>>
__device__ __forceinline__ void consume(const Product& product, const PrefillTile& tile, Ring& ring,
                                        int warp) {
  if constexpr (kTokens < kPrefillTokens) {
    if (tile.job.count > kTokens)
      return consume<V, kTokens + kWidthStep<V>>(product, tile, ring, warp);
  }
  PrefillConsumer<V, kTokens>(product, tile, warp).run(ring);
}

template <class V>
__global__ void __launch_bounds__(kPrefillThreads, 1)
    prefill_kernel(const __grid_constant__ Product product) {
  extern __shared__ __align__(1024) std::byte swizzled_stages[];
  __shared__ Ring::Barriers barriers[2];

  const int warp = warp_index();
  Ring ring(swizzled_stages, barriers[0], product.tiling, threadIdx.x, kGroupWarps);
  ring.init_releases(threadIdx.x, kPrefillWarps);
  __syncthreads();
  ptx::await_previous_kernel();
  if (warp >= kPrefillWarps) {
    ptx::yield_registers<56>();
    for_each_tile(product, [&](const PrefillTile& tile) {
      if (tile.job.expert != Routing::kNoExpert)
        produce<V>(product, tile, ring, warp - kPrefillWarps);
    });
    ptx::wait_for_copies();
  } else {
    ptx::take_registers<224>();
    for_each_tile(product, [&](const PrefillTile& tile) __attribute__((always_inline)) {
      consume<V>(product, tile, ring, warp);
    });
  }
}

template <class X>
Entry<Product> prefill_entry(const Format& format) {
  return select_variant<X>(format, []<class V>(V) -> Entry<Product> {
    if constexpr (has_range_of(kDTypeOf<X>, V::kMagnitudeType)) {
      return prefill_kernel<V>;
    } else {
      return nullptr;
    }
  });
}

}  // namespace switchglu::cuda
