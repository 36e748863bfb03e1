#pragma once

// Fetching experts: a persistent kernel that pulls them over the link and repacks them on the way,
// so that the host keeps only the CPU's layout. A block owns 16 rows of one matrix, which are a
// tile of both layouts. It takes them a chunk of columns at a time:
//
//     host memory --as it lies--> shared memory --unpack--> shared memory --pack.cuh--> the slot
//
// The link sees only long, coalesced reads. An expert that comes from the cache is just copied.

#include <algorithm>

#include "cuda/pack.cuh"
#include "cuda/ptx/sync.cuh"
#include "formats/host_layout.h"
#include "ops/expert_cache.h"

namespace switchglu::cuda {

/// A block has a warp for each row.
inline constexpr int kFetchThreads = kTileN * kWarpSize;
inline constexpr int kFetchChunkBytes = 16 << 10;
static_assert(kTileN == HostLayout::kTileRows && kFetchThreads % kPackThreads == 0);

/// One of an expert's matrices on both sides of the link.
struct FetchedMatrix {
  FetchedMatrix() = default;
  FetchedMatrix(const PackedMatrix& from, const PackedMatrix& to)
      : host(from.spec),
        staged(Staged::of(to.spec)),
        parts(to),
        source(from.data),
        source_order(from.column_order),
        // NOLINTNEXTLINE(*-const-cast): only the GEMMs' view of the memory is read-only
        order(const_cast<std::int32_t*>(to.column_order)) {
    // A chunk is whole groups and whole K-tiles. Unpacked, a group's zero point takes a byte.
    constexpr int kStep = SuperBlock::kColumns;
    const auto step_bytes = static_cast<int>(start_of(kStep)) + kTileN * kStep / host.group_columns;
    chunk_columns = kFetchChunkBytes / step_bytes * kStep;
  }

  HostLayout host;
  Staged staged{};
  WeightParts parts;
  const std::byte* source = nullptr;
  const std::int32_t* source_order = nullptr;
  std::int32_t* order = nullptr;  ///< null without act-order
  int chunk_columns = 0;

  /// Returns where a host's tile has a column that starts a group, or any of a matrix without
  /// groups.
  [[nodiscard]] SWITCHGLU_INLINE std::int64_t start_of(int column) const {
    return column * host.group_bytes / host.group_columns;
  }
};

struct FetchParams {
  explicit FetchParams(const FetchExperts& op)
      : list(op.list),
        cached(op.cached),
        host_slot_bytes(op.host.gate.slot_bytes),
        first(op.first),
        end(op.end) {
    const auto add = [&](const PackedMatrix& from, const PackedMatrix& to) {
      matrices[matrix_count] = {from, to};
      tiles += matrices[matrix_count++].host.tiles;
    };
    add(op.host.gate, op.to.gate);
    if (op.to.activation.has_gate()) add(op.host.up, op.to.up);
    add(op.host.down, op.to.down);
  }

  TransferList list;
  const std::byte* cached;
  std::int64_t host_slot_bytes;
  int first, end;
  FetchedMatrix matrices[3];
  int matrix_count = 0;
  int tiles = 0;  ///< of an expert
};

/// A block's work on one tile from the host.
class TileFetcher {
  /// Groups with zero points are aligned to no more.
  using Word = std::uint64_t;

 public:
  struct Shared {
    Word tiled[kFetchChunkBytes / sizeof(Word)];
    alignas(16) std::byte unpacked[kFetchChunkBytes];
  };

  __device__ TileFetcher(const FetchedMatrix& matrix, std::int64_t source_offset, int slot,
                         int tile, Shared& shared)
      : matrix_(matrix), source_offset_(source_offset), slot_(slot), tile_(tile), shared_(shared) {}

  __device__ void run() const {
    float largest = 0;
    for (int first = 0; first < host_.columns; first += matrix_.chunk_columns) {
      const int columns = min(matrix_.chunk_columns, host_.columns - first);
      pull(first, columns);
      __syncthreads();
      const Staged chunk = unpack(first, columns);
      __syncthreads();
      for (int k_tile = threadIdx.x / kPackThreads; k_tile < chunk.layout.k_tiles;
           k_tile += kFetchThreads / kPackThreads) {
        pack_k_tile(chunk, {0, k_tile});
      }
      largest = fmaxf(largest, largest_magnitude(chunk, row_));
    }
    write_trailer(row_exponent(largest));
  }

 private:
  template <class T>
  __device__ const T* on_host(const void* start, std::int64_t offset = 0) const {
    return reinterpret_cast<const T*>(static_cast<const std::byte*>(start) + source_offset_ +
                                      offset);
  }

  /// All of a thread's loads are in flight together, since each takes microseconds.
  __device__ void pull(int first, int columns) const {
    constexpr int kLoads = kFetchChunkBytes / sizeof(Word) / kFetchThreads;
    const Word* from =
        on_host<Word>(matrix_.source, tile_ * host_.tile_bytes + matrix_.start_of(first));
    const auto count = static_cast<int>(matrix_.start_of(columns) / sizeof(Word));
    Word words[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int at = i * kFetchThreads + threadIdx.x;
      words[i] = at < count ? from[at] : 0;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) shared_.tiled[i * kFetchThreads + threadIdx.x] = words[i];
  }

  /// Each warp unpacks its row of the chunk. Returns the chunk as a matrix of its own.
  __device__ Staged unpack(int first, int columns) const {
    const auto* tiled = reinterpret_cast<const std::byte*>(shared_.tiled);
    std::byte* free = shared_.unpacked;
    const auto unpack_part = [&](const HostLayout::Part& part, int row_elements) {
      std::byte* rows = free;
      const int size = part.element_bytes;
      free += kTileN * row_elements * size;
      for (int i = lane_index(); i < row_elements && size > 0; i += kWarpSize) {
        const std::byte* from = tiled + host_.place_of(part, row_, i);
        std::byte* to = rows + (row_ * row_elements + i) * size;
        // Groups and their parts start on multiples of 8 bytes.
        if (size == sizeof(std::uint32_t)) {
          *reinterpret_cast<std::uint32_t*>(to) = *reinterpret_cast<const std::uint32_t*>(from);
        } else {
          for (int byte = 0; byte < size; ++byte) to[byte] = from[byte];
        }
      }
      return rows;
    };
    Staged chunk = matrix_.staged;
    const KTileLayout& k_tile = chunk.layout.k_tile;
    const int groups = host_.codes_at > 0 ? columns / host_.group_columns : 0;
    chunk.from.codes = unpack_part(host_.codes(), columns * k_tile.bits / 8 / host_.word_bytes);
    chunk.from.scales = unpack_part(host_.scales(), groups * host_.scales().row_elements);
    chunk.from.offsets = unpack_part(host_.offsets(), groups);
    for (int i = lane_index(); i < groups && host_.has_zero_points(); i += kWarpSize)
      free[row_ * groups + i] = host_.zero_point(tiled, row_, i);

    chunk.rows = min(host_.rows - tile_ * kTileN, kTileN);
    chunk.out = parts_.of_expert(parts_.tiles, slot_) + chunk.layout.n_tile_start(tile_) +
                first / tile_k(k_tile.bits) * k_tile.bytes;
    chunk.layout.set_columns(columns);
    return chunk;
  }

  __device__ void write_trailer(int exponent) const {
    const int row = tile_ * kTileN + row_;
    if (lane_index() == 0) {
      parts_.of_expert(parts_.row_exponents, slot_)[row] = exponent;
      if (parts_.biases != nullptr)
        parts_.of_expert(parts_.biases, slot_)[row] =
            on_host<float>(matrix_.source, host_.bias_at)[row];
      if (parts_.global_scale != nullptr && row == 0)
        *parts_.of_expert(parts_.global_scale, slot_) =
            *on_host<float>(matrix_.source, host_.global_scale_at);
    }
    if (matrix_.order == nullptr) return;
    for (int i = tile_ * kFetchThreads + threadIdx.x; i < host_.columns;
         i += host_.tiles * kFetchThreads)
      parts_.of_expert(matrix_.order, slot_)[i] = on_host<std::int32_t>(matrix_.source_order)[i];
  }

  const FetchedMatrix& matrix_;
  const HostLayout& host_ = matrix_.host;
  const WeightParts& parts_ = matrix_.parts;
  const std::int64_t source_offset_;
  const int slot_, tile_;
  const int row_ = threadIdx.x / kWarpSize;
  Shared& shared_;
};

/// Copies a block's share of a slot, of which there are as many as an expert has tiles.
__device__ inline void copy_cached(const FetchParams& params, const Transfer& transfer, int share) {
  const WeightParts& parts = params.matrices[0].parts;
  const auto* from =
      reinterpret_cast<const uint4*>(params.cached + transfer.from * parts.slot_bytes);
  auto* to = reinterpret_cast<uint4*>(parts.of_expert(parts.tiles, transfer.to));
  const std::int64_t count = parts.slot_bytes / sizeof(uint4);
  const std::int64_t end = count * (share + 1) / params.tiles;
  for (std::int64_t i = count * share / params.tiles + threadIdx.x; i < end; i += kFetchThreads)
    to[i] = from[i];
}

/// It may trigger early, since the first GEMM of a routed call reads no weights ahead of its wait.
/// The launch bounds ask for one block per SM, since two would cap a thread at 64 registers, and
/// the spills would cost a layer 20 us.
__global__ void __launch_bounds__(kFetchThreads, 1)
    fetch_kernel(const __grid_constant__ FetchParams params) {
  __shared__ TileFetcher::Shared shared;
  ptx::pdl_wait_and_trigger();
  const std::int64_t tasks = std::int64_t{*params.list.count} * params.tiles;
  for (std::int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    const Transfer transfer = params.list.items[task / params.tiles];
    auto tile = static_cast<int>(task % params.tiles);
    if (transfer.expert < params.first || transfer.expert >= params.end) continue;
    if (transfer.from != kNoId) {
      copy_cached(params, transfer, tile);
      continue;
    }
    const FetchedMatrix* matrix = params.matrices;
    for (; tile >= matrix->host.tiles; ++matrix) tile -= matrix->host.tiles;
    const std::int64_t source_offset = (transfer.expert - params.first) * params.host_slot_bytes;
    TileFetcher(*matrix, source_offset, transfer.to, tile, shared).run();
  }
}

}  // namespace switchglu::cuda
