#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "cuda/operators.h"
#include "cuda/ops/groups.cuh"
#include "ops/rows.h"

namespace switchglu::cuda {

namespace {

/// The argsort is CUB's radix sort. The layers' own sort is quicker, but it is not stable.
struct Workspace {
  Workspace(const Argsort& op, const OpContext& context)
      : arena(context.workspace),
        keys(arena.take<std::uint16_t>(op.count)),
        sorted_keys(arena.take<std::uint16_t>(op.count)) {
    sort(op, context);  // without storage it only finds the size
    storage = arena.take<std::byte>(static_cast<std::int64_t>(storage_bytes));
  }

  /// Sorts the indices in `inverse` into `order`.
  void sort(const Argsort& op, const OpContext& context) {
    check(cub::DeviceRadixSort::SortPairs(storage, storage_bytes, keys, sorted_keys, op.inverse,
                                          op.order, op.count, 0,
                                          std::bit_width(unsigned{Argsort::kKeys - 1}),
                                          static_cast<cudaStream_t>(context.stream)),
          "sorting");
  }

  Arena arena;
  std::uint16_t* keys;
  std::uint16_t* sorted_keys;
  void* storage = nullptr;
  std::size_t storage_bytes = 0;
};

struct WriteKeys {
  Argsort op;
  std::uint16_t* keys;

  __device__ void operator()(int index) const {
    keys[index] = op.key(index);
    op.inverse[index] = index;
  }
};

struct Invert {
  Argsort op;

  __device__ void operator()(int place) const { op.inverse[op.order[place]] = place; }
};

template <class Chunk>
struct GatherChunk {
  GatherRows op;
  std::int64_t row_chunks;

  __device__ void operator()(std::int64_t index) const {
    const std::int64_t row = index / row_chunks;
    const int source = op.source(row);
    const Chunk* from = static_cast<const Chunk*>(op.from);
    static_cast<Chunk*>(op.to)[index] =
        source == kNoId ? Chunk{} : from[index + (source - row) * row_chunks];
  }
};

template <class Word>
struct GatherElement {
  GatherColumns op;

  __device__ void operator()(std::int64_t index) const {
    const auto pair = static_cast<int>(index / op.columns);
    op.copy<Word>(pair, op.routing.expert(pair), index - std::int64_t{pair} * op.columns);
  }
};

struct ListExpert {
  Broadcast broadcast;
  int first_row;
  int* experts;

  __device__ void operator()(int row) const {
    experts[row] = broadcast.source(first_row + row).expert;
  }
};

/// Copies in the first of the types that rows and pointers are aligned to.
template <class Chunk, class... Narrower>
void gather_rows(const GatherRows& op, const OpContext& context, const Gpu& gpu) {
  if constexpr (sizeof...(Narrower) > 0) {
    if (op.row_bytes % sizeof(Chunk) != 0 || !is_aligned(op.from, sizeof(Chunk)) ||
        !is_aligned(op.to, sizeof(Chunk))) {
      return gather_rows<Narrower...>(op, context, gpu);
    }
  }
  const std::int64_t row_chunks = op.row_bytes / sizeof(Chunk);
  launch_for_each({gpu, context.stream}, op.rows * row_chunks, GatherChunk<Chunk>{op, row_chunks});
}

}  // namespace

std::size_t workspace_of(const Argsort& op, const Gpu& /*gpu*/) {
  return Workspace(op, {}).arena.used();
}

void launch(const Argsort& op, const OpContext& context, const Gpu& gpu) {
  const Launcher launcher{gpu, context.stream};
  Workspace workspace(op, context);
  launch_for_each(launcher, op.count, WriteKeys{op, workspace.keys});
  workspace.sort(op, context);
  launch_for_each(launcher, op.count, Invert{op});
}

void launch(const GatherRows& op, const OpContext& context, const Gpu& gpu) {
  gather_rows<uint4, std::uint32_t, std::uint8_t>(op, context, gpu);
}

void launch(const Add& op, const OpContext& context, const Gpu& gpu) {
  launch_for_each({gpu, context.stream}, op.count, op);
}

void launch(const GatherColumns& op, const OpContext& context, const Gpu& gpu) {
  const std::int64_t count = std::int64_t{op.routing.pairs()} * op.columns;
  if (size_of(op.dtype) == 2) {
    launch_for_each({gpu, context.stream}, count, GatherElement<std::uint16_t>{op});
  } else {
    launch_for_each({gpu, context.stream}, count, GatherElement<std::uint32_t>{op});
  }
}

void launch_list_experts(const Launcher& launch, const Broadcast& broadcast, int first_row,
                         int rows, int* experts) {
  launch_for_each(launch, rows, ListExpert{broadcast, first_row, experts});
}

void prepare_rows(const Gpu& gpu) {
  prepare(for_each_kernel<Add>, gpu);
  prepare(for_each_kernel<GatherChunk<uint4>>, gpu);
  prepare(for_each_kernel<GatherElement<std::uint16_t>>, gpu);
  prepare(for_each_kernel<GatherElement<std::uint32_t>>, gpu);
}

}  // namespace switchglu::cuda
