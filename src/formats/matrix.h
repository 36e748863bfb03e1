#pragma once

// The shapes and formats of weights, and a view of one unpacked matrix. The unpacked layout is
// row-major, and is the one that MLX stores.

#include <array>
#include <cstddef>
#include <cstdint>

#include "formats/format.h"
#include "switchglu/activation.h"

namespace switchglu {

/// MLX stores a row's bit stream in words of so many bits.
inline constexpr int kWordBits = 32;

/// Act-order GPTQ quantizes a matrix's columns in an order of its own. Such a matrix is stored in
/// that order, so that its groups are contiguous, and its input is permuted to match.
enum class ColumnOrder : std::uint8_t {
  kNatural,
  kPermuted,  ///< Each expert has a permutation.
  kLikeGate,  ///< An up projection has gate's permutations, so the two can share their input.
};

/// One projection of every expert, without its data.
struct MatrixSpec {
  Format format;
  std::int64_t experts = 0;
  std::int64_t rows = 0;     ///< outputs
  std::int64_t columns = 0;  ///< inputs; a multiple of the group size
  bool has_bias = false;     ///< a learned one
  ColumnOrder column_order = ColumnOrder::kNatural;
  /// Packing sets these where the scales lie too far apart for a kernel that dequantizes weights to
  /// that type. See ops/scale_range.h.
  bool exceeds_float16 = false;
  bool exceeds_bfloat16 = false;
  bool exceeds_e4m3 = false;

  [[nodiscard]] bool is_permuted() const { return column_order != ColumnOrder::kNatural; }
  [[nodiscard]] bool exceeds(DType dtype) const {
    if (dtype == DType::kFloat16) return exceeds_float16;
    if (dtype == DType::kBFloat16) return exceeds_bfloat16;
    return dtype == DType::kE4M3 && exceeds_e4m3;
  }
  [[nodiscard]] std::int64_t groups() const {
    return format.group_size == 0 ? 0 : columns / format.group_size;
  }
  /// Returns the elements in a row of the scales' tensor.
  [[nodiscard]] std::int64_t scale_elements() const {
    return groups() * static_cast<int>(format.scale_bytes() / size_of(format.scale_storage()));
  }
  /// Returns the bytes of one row's codes.
  [[nodiscard]] std::int64_t row_bytes() const { return columns * format.info().bits / 8; }
  /// Returns the bytes of one expert's codes, scales and packed offsets.
  [[nodiscard]] std::int64_t expert_bytes() const {
    const int group_bits = 8 * static_cast<int>(format.scale_bytes()) + format.packed_offset_bits();
    return rows * row_bytes() + rows * groups() * group_bits / 8;
  }
};

/// The matrices that an expert stores and multiplies, in order: any gate, up and down.
class GluMatrices {
 public:
  static constexpr std::size_t count(const Activation& activation) {
    return activation.has_gate() ? 3 : 2;
  }

  GluMatrices(const std::array<MatrixSpec, 3>& all, const Activation& activation)
      : all_(all), count_(count(activation)) {}

  [[nodiscard]] const MatrixSpec* begin() const { return end() - count_; }
  [[nodiscard]] const MatrixSpec* end() const { return all_.data() + all_.size(); }

 private:
  std::array<MatrixSpec, 3> all_;
  std::size_t count_;
};

/// Experts that share their formats, without their data. Gate and up are [I, H] and down is [H, I].
///
/// Where experts have no gate, `gate` is a second name for up's matrix, here and in their stored
/// and packed banks. So `gate` is always the first GEMM, and only `has_gate` says whether up is
/// another.
struct GluSpec {
  MatrixSpec gate, up, down;
  Activation activation;

  [[nodiscard]] bool has_gate() const { return activation.has_gate(); }
  [[nodiscard]] GluMatrices matrices() const { return {{gate, up, down}, activation}; }
  [[nodiscard]] std::int64_t experts() const { return gate.experts; }
  [[nodiscard]] std::int64_t hidden_size() const { return gate.columns; }
  [[nodiscard]] std::int64_t intermediate_size() const { return gate.rows; }
  [[nodiscard]] bool exceeds(DType dtype) const {
    return gate.exceeds(dtype) || up.exceeds(dtype) || down.exceeds(dtype);
  }
  [[nodiscard]] std::int64_t expert_bytes() const {
    std::int64_t bytes = 0;
    for (const MatrixSpec& matrix : matrices()) bytes += matrix.expert_bytes();
    return bytes;
  }
};

/// One expert's matrix in the unpacked layout. A checkpoint's arrays may have any alignment.
struct StoredMatrix {
  const std::byte* codes = nullptr;    ///< [rows] little-endian bit streams
  const std::byte* scales = nullptr;   ///< [rows, groups]
  const std::byte* offsets = nullptr;  ///< like the scales
  const std::byte* bias = nullptr;     ///< [rows]
  float global_scale = 1;              ///< multiplies every weight
  DType bias_type = DType::kFloat32;

  /// Returns the matrix from `row` on, without any bias.
  [[nodiscard]] StoredMatrix from_row(const MatrixSpec& spec, std::int64_t row) const {
    const std::int64_t group = row * spec.groups();
    return {.codes = codes + row * spec.row_bytes(),
            .scales = scales + group * spec.format.scale_bytes(),
            .offsets = offsets + group * spec.format.offset_bytes(),
            .global_scale = global_scale};
  }
};

}  // namespace switchglu
