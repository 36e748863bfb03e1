#pragma once

// ggml's I-quants.

#include "formats/codec.h"
#include "formats/codecs/i_quant_grids.h"

namespace switchglu {

/// The four s of sub-blocks of 32 lie beside d. The eight of sub-blocks of 16 fill word 1.
template <int SubBlock, int Words, int IndicesAt = 0>
using OddScales = SuperBlockScales<SuperBlock{.sub_block = SubBlock,
                                              .words = Words,
                                              .scales = SuperBlock::Scales::kOdd,
                                              .scale_bits = 4,
                                              .scales_at = SubBlock == 32 ? 16 : 32,
                                              .indices_at = IndicesAt}>;

struct Iq2Xxs : BasicCodec<GridCode<Iq2XxsGrid>, OddScales<32, 1>> {
  static constexpr std::string_view kMode = "iq2_xxs";
};
struct Iq2Xs : BasicCodec<GridCode<Iq2XsGrid>, OddScales<16, 2, 16>> {
  static constexpr std::string_view kMode = "iq2_xs";
};
struct Iq2S : BasicCodec<GridCode<Iq2SGrid>, OddScales<16, 3, 64>> {
  static constexpr std::string_view kMode = "iq2_s";
};
struct Iq3Xxs : BasicCodec<GridCode<Iq3XxsGrid>, OddScales<32, 1>> {
  static constexpr std::string_view kMode = "iq3_xxs";
};
struct Iq3S : BasicCodec<GridCode<Iq3SGrid>, OddScales<32, 2, 32>> {
  static constexpr std::string_view kMode = "iq3_s";
};

struct Iq4Levels {
  static constexpr std::array<std::int8_t, 16> kLevels{-127, -104, -83, -65, -49, -35, -22, -10,
                                                       1,    13,   25,  38,  53,  69,  89,  113};
  static constexpr float kUnit = 1;
};

struct Iq4Nl : BasicCodec<TableCode<Iq4Levels>, GroupScales<TypeList<Float16>, 32>> {
  static constexpr std::string_view kMode = "iq4_nl";
};
struct Iq4Xs : BasicCodec<TableCode<Iq4Levels>,
                          SuperBlockScales<SuperBlock{.sub_block = 32,
                                                      .words = 2,
                                                      .scales = SuperBlock::Scales::kSigned,
                                                      .scale_bits = 8}>> {
  static constexpr std::string_view kMode = "iq4_xs";
};

}  // namespace switchglu
