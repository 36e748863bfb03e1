#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "formats/stored.h"

namespace switchglu {

/// See `GroupsToQuantize`.
struct GroupsToDequantize {
  /// Weights whose codes are whole bytes, and lie in one group.
  static constexpr int kRun = 8;

  Format format;
  StoredMatrix stored;
  std::int64_t runs = 0;
  void* weights = nullptr;
  DType dtype = DType::kFloat32;
  void* stream = nullptr;

  /// The weights of run number `run`, each rounded once.
  template <class Codec>
  [[nodiscard]] SWITCHGLU_INLINE std::array<float, kRun> values(std::int64_t run) const {
    using Code = Codec::Code;
    const std::int64_t group = kIsScaled<Codec> ? run * kRun / format.group_size : 0;
    const float scale = kIsScaled<Codec> ? read_float(stored.scales, format.scale_type, group) : 1;
    const float offset =
        Codec::kHasOffsets ? read_float(stored.offsets, format.offset_type, group) : 0;
    std::array<float, kRun> result{};
    for (int i = 0; i < kRun; ++i) {
      const std::uint32_t code = read_code(stored.codes + run * Code::kBits, Code::kBits, i);
      const float value = std::is_same_v<Code, E4M3Code>
                              ? to_float(E4M3{static_cast<std::uint8_t>(code)})  // NaN too
                              : Code::value(code);
      result[i] =
          Codec::kHasOffsets ? fmaf(scale, value, offset) : scale * value * stored.global_scale;
    }
    return result;
  }
};

}  // namespace switchglu
