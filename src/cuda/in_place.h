#pragma once

// A gathered product on weights in MLX's layout, as the host describes it to the kernel.

#include "backend/gather.h"
#include "cuda/product.h"

namespace switchglu::cuda {

inline constexpr int kInPlaceWarps = 8;
inline constexpr int kInPlaceStep = 32;    ///< the most columns that share a scale in a kernel
inline constexpr int kInPlaceTokens = 32;  ///< the most in one job
/// Floats for each token, where the warps leave their sums.
inline constexpr int kInPlaceSumPitch = kInPlaceWarps * kStripRows + 4;

/// A block's shared memory: some columns of its weights and of its tokens. Places and pitches are
/// in bytes.
struct InPlaceStage {
  int strips = 0;   ///< that the block owns; a power of two
  int columns = 0;  ///< a power of two, and a multiple of every group size
  int code_pitch = 0;
  int groups_at = 0;  ///< a scale and an offset for each group, in float32
  int group_pitch = 0;
  int tokens_at = 0;
  int token_pitch = 0;
};

/// For a chunk of the result's rows.
struct InPlaceProduct {
  Gather gather;
  int first_row = 0;
  Schedule schedule = {};  ///< this and `stage` only after a sort
  Input x = {};
  int group_shift = 0;      ///< log2 of the group size
  bool wide_codes = false;  ///< whether every row of codes starts on a multiple of 16 bytes
  InPlaceStage stage = {};
};

/// The expert of each of a chunk's rows, for the sort.
struct Listing {
  Broadcast broadcast;
  int first_row = 0;
  int rows = 0;
  int* experts = nullptr;
};

void launch_listing(const Launcher& launch, const Listing& listing);

/// Compiled in a file for each X.
template <class X>
Entry<InPlaceProduct> in_place_entry(const Format& format, bool is_sorted);

}  // namespace switchglu::cuda
