#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <vector>

#include "core/json.h"

namespace switchglu {

/// What a configuration says of a quantization other than MLX's, as far as tensors cannot say it.
struct Scheme {
  /// GPTQ and AWQ give their tensors the same names.
  enum class Packing : std::uint8_t { kUnknown, kGptqV1, kGptqV2, kGptqPlanar, kAwq };

  /// One way in which some of the modules are stored. Tensors tell this by themselves, so its
  /// values are read, and can be refused, only where there are no tensors.
  struct Encoding {
    enum class Kind : std::uint8_t { kUnknown, kGptqOrAwq, kIntegers, kFp8, kMxfp4, kNvfp4 };

    Kind kind;
    Json bits = {};   ///< of integers, or the setting that leaves the kind unknown
    Json block = {};  ///< a group size, or [rows, columns]
    int usual_bits = 4;

    /// Returns how many rows and columns share a scale. The columns are 0 unless they are stated.
    [[nodiscard]] std::array<int, 2> block_shape() const;
  };

  /// From `quantization_config` and the quantizer's own file, either of which may be absent.
  /// Refuses, by name, whatever the importers do not read exactly.
  static Scheme read(const Json& config, const Json& sidecar);
  /// Returns false for MLX's checkpoints and unquantized ones. It reads no module's settings.
  static bool is_stated(const Json& config, const Json& sidecar);

  /// Also accepts scales that have been repeated for a half, a quarter and so on of their block. A
  /// tensor-parallel shard needs that where it starts inside a block.
  void allow_repeated_scales();

  Packing packing = Packing::kUnknown;
  bool is_symmetric = false;       ///< whether GPTQ's zero points are all the middle code
  bool needs_zero_points = false;  ///< whether all that is pack-quantized is asymmetric
  /// Whether every module is in act-order, and so has to say which group each column is in.
  bool needs_g_idx = false;
  /// Whether GPTQ's 5 and 6 bits are bit streams, as AutoRound's are. GPTQModel's are bit planes.
  bool has_wide_streams = false;
  bool has_float_codes = false;  ///< whether all codes are floats, even if they are typed int8
  bool scales_divide = false;    ///< whether an FP8 weight is its code over its scale
  /// How many rows, and how many columns, may share a scale. Empty where nothing is said.
  std::vector<int> block_rows, block_columns;
  /// The bits of compressed-tensors' integers, for a module without a `weight_shape`.
  std::set<int> integer_bits;
  std::vector<Encoding> encodings;
};

}  // namespace switchglu
