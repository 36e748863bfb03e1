#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "checkpoint/module.h"
#include "checkpoint/scheme.h"
#include "core/floats.h"
#include "switchglu/load_options.h"

namespace switchglu::importers {

/// The tensor `name`, or an absent part. Refuses one that is empty or not in host memory.
Part find_part(const Weights& weights, std::string name);

/// A module as its checkpoint has it.
struct Source {
  const Weights& weights;
  const Scheme& scheme;
  std::string_view name;

  [[nodiscard]] Part find(std::string_view suffix) const;
  /// The first of `suffixes` that the module has, or else the last.
  [[nodiscard]] std::string_view first_of(std::initializer_list<std::string_view> suffixes) const;
  /// What the scales are called that lie beside a plain `weight`.
  [[nodiscard]] std::string_view scales_suffix() const {
    return first_of({"weight_scale_inv", "scale", "weight_scale"});
  }
  /// Refuses a tensor other than these, `bias`, and leftovers.
  void allow_only(std::string_view format, std::initializer_list<std::string_view> suffixes) const;
};

inline constexpr std::initializer_list<DType> kFloats{DType::kFloat32, DType::kFloat16,
                                                      DType::kBFloat16};
inline constexpr std::initializer_list<DType> kBytes{DType::kUInt8, DType::kInt8};
inline constexpr std::initializer_list<DType> kExponents{DType::kUInt8, DType::kE8M0};
inline constexpr std::initializer_list<DType> kWords{DType::kInt32, DType::kUInt32};

/// Refuses a part that is missing, or of another type or rank.
Part require(Part part, std::initializer_list<DType> dtypes, int rank);
/// Refuses a shape other than the one that `model` implies.
void check_shape(const Part& part, const Shape& expected, const Part& model);

/// Whether every byte of a part is `byte`, as it is for one that is absent.
bool is_filled_with(const Part& part, std::uint8_t byte);
/// Refuses zero points other than 0, which a symmetric scheme may have stored.
void check_symmetric(const Part& zero_points);

/// The same bytes as rows of 32-bit words.
Part as_words(Part bytes);

inline const std::byte* bytes_of(const Part& part) {
  return static_cast<const std::byte*>(part->data);
}

/// How many of `weight`'s `extent` rows or columns share each of the `count` scales along them.
std::int64_t solve_block(std::int64_t extent, std::int64_t count, std::span<const int> declared,
                         const Part& scales, const Part& weight);

/// A codec's groups, laid over blocks of `block` columns that may be larger or overhang a row.
class Groups {
 public:
  /// `rows` is [rows] or [matrices, rows].
  Groups(const Shape& rows, std::int64_t columns, std::int64_t block, const Part& scales);

  /// A part with `value(matrix, row, block)` for each group.
  template <class Value>
  [[nodiscard]] Part spread(std::string name, DType dtype, const Value& value) const {
    const auto convert = [*this, dtype, value](std::int64_t matrix, std::byte* to) {
      for (std::int64_t group = 0; group < shape_[-1]; ++group) {
        const std::int64_t block = group * size_ / block_;
        for (std::int64_t row = 0; row < shape_[-2]; ++row) {
          write_float(to, dtype, row * shape_[-1] + group, value(matrix, row, block));
        }
      }
    };
    return {std::move(name), TensorView{nullptr, dtype, shape_}, convert};
  }

 private:
  Shape shape_;
  std::int64_t block_;
  std::int64_t size_;
};

/// A matrix in memory, whose rows and columns are so many elements apart.
struct Strided {
  const std::byte* data;
  std::size_t element_bytes;
  std::int64_t row_step, column_step;

  void copy(std::int64_t rows, std::int64_t columns, std::byte* to) const;
};

}  // namespace switchglu::importers
