#include "backend/rows.h"
#include "cuda/each.cuh"
#include "cuda/in_place.h"
#include "cuda/operators.h"

namespace switchglu::cuda {
namespace {

template <class Piece>
struct TakePiece {
  Taking taking;
  std::int64_t row_pieces;

  __device__ void operator()(std::int64_t index) const {
    const std::int64_t row = index / row_pieces;
    const int source = taking.source(row);
    const Piece* from = static_cast<const Piece*>(taking.from);
    static_cast<Piece*>(taking.to)[index] =
        source == kNowhere ? Piece{} : from[index + (source - row) * row_pieces];
  }
};

template <class Word>
struct GatherElement {
  ColumnGather gather;

  __device__ void operator()(std::int64_t index) const {
    const auto pair = static_cast<int>(index / gather.columns);
    gather.copy<Word>(pair, gather.routing.expert(pair),
                      index - std::int64_t{pair} * gather.columns);
  }
};

struct ListRow {
  Listing listing;

  __device__ void operator()(int row) const {
    listing.experts[row] = listing.broadcast.source(listing.first_row + row).expert;
  }
};

/// In the first of the types that rows and pointers are aligned to.
template <class Piece, class... Narrower>
void take(const Taking& taking, const Gpu& gpu) {
  if constexpr (sizeof...(Narrower) > 0) {
    if (taking.row_bytes % sizeof(Piece) != 0 || !is_aligned(taking.from, sizeof(Piece)) ||
        !is_aligned(taking.to, sizeof(Piece))) {
      return take<Narrower...>(taking, gpu);
    }
  }
  const std::int64_t row_pieces = taking.row_bytes / sizeof(Piece);
  launch_each({gpu, taking.stream}, taking.rows * row_pieces, TakePiece<Piece>{taking, row_pieces});
}

}  // namespace

void launch(const Taking& taking, const Gpu& gpu) {
  take<uint4, std::uint32_t, std::uint8_t>(taking, gpu);
}

void launch(const Adding& adding, const Gpu& gpu) {
  launch_each({gpu, adding.stream}, adding.count, adding);
}

void launch(const IdMapping& mapping, const Gpu& gpu) {
  launch_each({gpu, mapping.stream}, mapping.count, mapping);
}

void launch(const ColumnGather& gather, const Gpu& gpu) {
  const std::int64_t count = std::int64_t{gather.routing.pairs()} * gather.columns;
  if (size_of(gather.dtype) == 2) {
    launch_each({gpu, gather.stream}, count, GatherElement<std::uint16_t>{gather});
  } else {
    launch_each({gpu, gather.stream}, count, GatherElement<std::uint32_t>{gather});
  }
}

void launch_listing(const Launcher& launch, const Listing& listing) {
  launch_each(launch, listing.rows, ListRow{listing});
}

void prepare_rows(const Gpu& gpu) {
  prepare(each_kernel<Adding>, gpu);
  prepare(each_kernel<IdMapping>, gpu);
  prepare(each_kernel<GatherElement<std::uint16_t>>, gpu);
  prepare(each_kernel<GatherElement<std::uint32_t>>, gpu);
}

}  // namespace switchglu::cuda
