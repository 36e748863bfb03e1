#pragma once

// ggml's K-quants.

#include "formats/codec.h"

namespace switchglu {

struct Q2K : BasicCodec<UnsignedCode<2>, SuperBlockScales<16, 0>> {
  static constexpr std::string_view kMode = "q2_k";
};
struct Q3K : BasicCodec<UnsignedCode<3, 16>, SuperBlockScales<16, 4>> {
  static constexpr std::string_view kMode = "q3_k";
};
struct Q4K : BasicCodec<UnsignedCode<4>, SuperBlockScales<32, 0>> {
  static constexpr std::string_view kMode = "q4_k";
};
struct Q5K : BasicCodec<UnsignedCode<5>, SuperBlockScales<32, 0>> {
  static constexpr std::string_view kMode = "q5_k";
};
struct Q6K : BasicCodec<UnsignedCode<6>, SuperBlockScales<16, 32>> {
  static constexpr std::string_view kMode = "q6_k";
};

}  // namespace switchglu
