#pragma once

// ggml's block types. Each maps exactly onto a codec, at most a tenth larger.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "formats/format.h"

namespace switchglu::ggml {

struct Type {
  std::uint32_t id;  ///< in a GGUF file
  std::string_view name;
  int weights;  ///< in a block
  int bytes;
};

inline constexpr auto kTypes = std::to_array<Type>({{2, "Q4_0", 32, 18},
                                                    {3, "Q4_1", 32, 20},
                                                    {6, "Q5_0", 32, 22},
                                                    {7, "Q5_1", 32, 24},
                                                    {8, "Q8_0", 32, 34},
                                                    {10, "Q2_K", 256, 84},
                                                    {11, "Q3_K", 256, 110},
                                                    {12, "Q4_K", 256, 144},
                                                    {13, "Q5_K", 256, 176},
                                                    {14, "Q6_K", 256, 210},
                                                    {16, "IQ2_XXS", 256, 66},
                                                    {17, "IQ2_XS", 256, 74},
                                                    {18, "IQ3_XXS", 256, 98},
                                                    {20, "IQ4_NL", 32, 18},
                                                    {21, "IQ3_S", 256, 110},
                                                    {22, "IQ2_S", 256, 82},
                                                    {23, "IQ4_XS", 256, 136},
                                                    {39, "MXFP4", 32, 17}});

/// Turns a type's blocks into the unpacked layout.
class Converter {
 public:
  /// The name is that of one of `kTypes`.
  explicit Converter(std::string_view type_name);

  [[nodiscard]] const Type& type() const { return type_; }
  [[nodiscard]] const Format& format() const { return format_; }

  /// Writes the codes, the scales or any offsets of `count` blocks. `part` counts as in `parts_of`.
  void write(std::size_t part, const std::byte* blocks, std::int64_t count, std::byte* to) const;

 private:
  Type type_{};
  Format format_;
  std::array<void (*)(const std::byte*, int, std::int64_t, std::byte*, std::int64_t), 3> writers_{};
  std::array<std::int64_t, 3> bytes_{};  ///< of each part of a block
};

}  // namespace switchglu::ggml
