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

struct AddElement {
  Adding adding;

  __device__ void operator()(std::int64_t index) const { adding.add(index); }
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
  launch_each({gpu, adding.stream}, adding.count, AddElement{adding});
}

void launch_listing(const Launcher& launch, const Listing& listing) {
  launch_each(launch, listing.rows, ListRow{listing});
}

void prepare_adding(const Gpu& gpu) { prepare(each_kernel<AddElement>, gpu); }

}  // namespace switchglu::cuda
