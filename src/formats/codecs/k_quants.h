#pragma once

// ggml's K-quants.

#include "formats/codec.h"

namespace switchglu {

/// The sub-blocks' s fill a word, and so do their m.
template <int SubBlock>
using WithMinimums = SuperBlockScales<SuperBlock{.sub_block = SubBlock,
                                                 .words = 3,
                                                 .scale_bits = 32 * SubBlock / SuperBlock::kColumns,
                                                 .has_minimums = true}>;

template <int Middle>
using AboutMiddle = SuperBlockScales<SuperBlock{.sub_block = 16,
                                                .words = 3,
                                                .scales = SuperBlock::Scales::kSigned,
                                                .scale_bits = 8,
                                                .middle = Middle}>;

struct Q2K : BasicCodec<UnsignedCode<2>, WithMinimums<16>> {
  static constexpr std::string_view kMode = "q2_k";
};
struct Q3K : BasicCodec<UnsignedCode<3, 16>, AboutMiddle<4>> {
  static constexpr std::string_view kMode = "q3_k";
};
struct Q4K : BasicCodec<UnsignedCode<4>, WithMinimums<32>> {
  static constexpr std::string_view kMode = "q4_k";
};
struct Q5K : BasicCodec<UnsignedCode<5>, WithMinimums<32>> {
  static constexpr std::string_view kMode = "q5_k";
};
struct Q6K : BasicCodec<UnsignedCode<6>, AboutMiddle<32>> {
  static constexpr std::string_view kMode = "q6_k";
};

}  // namespace switchglu
