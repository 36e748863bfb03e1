#include "checkpoint/importers/source.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>
#include <vector>

#include "checkpoint/names.h"
#include "core/arithmetic.h"
#include "core/refuse.h"
#include "formats/stored.h"

namespace switchglu::importers {
namespace {

template <std::size_t kSize>
void copy_elements(const Strided& from, std::int64_t rows, std::int64_t columns, std::byte* to) {
  constexpr std::int64_t kBand = 32;  // of rows, whose lines stay in the cache
  for (std::int64_t band = 0; band < rows; band += kBand) {
    for (std::int64_t column = 0; column < columns; ++column) {
      for (std::int64_t row = band; row < std::min(band + kBand, rows); ++row) {
        std::memcpy(to + (row * columns + column) * kSize,
                    from.data + (row * from.row_step + column * from.column_step) * kSize, kSize);
      }
    }
  }
}

}  // namespace

Part find_part(const Weights& weights, std::string name) {
  const auto found = weights.find(name);
  if (found == weights.end()) return {std::move(name)};
  const TensorView& tensor = found->second;
  if (tensor.device.kind != Device::Kind::kCpu) {
    refuse("{} is on {}: expected weights in host memory", name, to_string(tensor.device));
  }
  if (tensor.bytes() == 0) refuse("{} has shape {}, which is empty", name, to_string(tensor.shape));
  if (tensor.data == nullptr) refuse("{} has elements, but its data is null", name);
  return {std::move(name), tensor};
}

Part Source::find(std::string_view suffix) const {
  return find_part(weights, join_name(name, suffix));
}

std::string_view Source::first_of(std::initializer_list<std::string_view> suffixes) const {
  return *std::find_if(suffixes.begin(), suffixes.end() - 1,
                       [&](std::string_view suffix) { return static_cast<bool>(find(suffix)); });
}

void Source::allow_only(std::string_view format,
                        std::initializer_list<std::string_view> suffixes) const {
  for (const auto& [tensor, view] : entries_under(weights, name)) {
    const std::string_view suffix =
        std::string_view(tensor).substr(name.empty() ? 0 : name.size() + 1);
    if (suffix != "bias" && !is_leftover(tensor) && std::ranges::count(suffixes, suffix) == 0) {
      refuse("{} is not part of {} module: expected {} or bias", tensor, format,
             fmt::join(suffixes, ", "));
    }
  }
}

Part require(Part part, std::initializer_list<DType> dtypes, int rank) {
  if (!part) refuse("{} is missing", part.name);
  if (std::ranges::count(dtypes, part->dtype) == 0 || part->shape.rank() != rank) {
    std::vector<std::string_view> names;
    for (const DType dtype : dtypes) names.push_back(to_string(dtype));
    refuse("{} is {} of shape {}: expected {} with {} dimensions", part.name,
           to_string(part->dtype), to_string(part->shape), fmt::join(names, " or "), rank);
  }
  return part;
}

void check_shape(const Part& part, const Shape& expected, const Part& model) {
  if (part && part->shape != expected) {
    refuse("{} has shape {}: expected {} to match {}", part.name, to_string(part->shape),
           to_string(expected), model.name);
  }
}

bool is_filled_with(const Part& part, std::uint8_t byte) {
  return !part || std::all_of(bytes_of(part), bytes_of(part) + part->bytes(),
                              [&](std::byte each) { return each == std::byte{byte}; });
}

void check_symmetric(const Part& zero_points) {
  if (!is_filled_with(zero_points, 0)) {
    refuse("{} is not all zeros, but floating-point codes have no zero point", zero_points.name);
  }
}

Part as_words(Part bytes) {
  constexpr std::int64_t kWordBytes = kWordBits / 8;
  const Shape shape = bytes->shape;
  if (shape[-1] % kWordBytes != 0) {
    refuse("{} has rows of {} bytes: expected a multiple of {}", bytes.name, shape[-1], kWordBytes);
  }
  TensorView words{bytes->data, DType::kUInt32};
  for (int axis = 0; axis + 1 < shape.rank(); ++axis) words.shape.push_back(shape[axis]);
  words.shape.push_back(shape[-1] / kWordBytes);
  bytes.tensor = words;
  return bytes;
}

std::int64_t solve_block(std::int64_t extent, std::int64_t count, std::span<const int> declared,
                         const Part& scales, const Part& weight) {
  if (count == 1) return extent;
  if (count == extent) return 1;
  std::set<std::int64_t> sizes(declared.begin(), declared.end());
  // An even split is no proof, since the last block may be short.
  if (constexpr int kUsual = 128; sizes.empty()) sizes = {kUsual, extent / count};
  const std::string listed = fmt::to_string(fmt::join(sizes, " or "));
  std::erase_if(sizes, [&](std::int64_t size) {
    const bool is_guess = declared.empty() && size == extent / count;
    return is_guess ? size * count != extent : ceil_div(extent, size) != count;
  });
  if (sizes.size() != 1) {
    refuse("{} has {} scales for {} of {}'s rows or columns: expected blocks of {}{}", scales.name,
           count, extent, weight.name, listed,
           sizes.empty() ? "" : ", but more than one of those fits");
  }
  return *sizes.begin();
}

Groups::Groups(const Shape& rows, std::int64_t columns, std::int64_t block, const Part& scales)
    : shape_(rows),
      block_(block),
      size_(std::gcd(std::gcd(columns, block), Fp8::kGroupSizes.back())) {
  static_assert(Fp8::kGroupSizes == Affine<4>::kGroupSizes);
  if (size_ < Fp8::kGroupSizes.front()) {
    refuse("{} has groups of {} in rows of {}: expected multiples of {}", scales.name, block,
           columns, Fp8::kGroupSizes.front());
  }
  shape_.push_back(columns / size_);
}

void Strided::copy(std::int64_t rows, std::int64_t columns, std::byte* to) const {
  if (column_step == 1) {
    for (std::int64_t row = 0; row < rows; ++row) {
      to = std::copy_n(data + row * row_step * element_bytes, columns * element_bytes, to);
    }
  } else if (element_bytes == 1) {
    copy_elements<1>(*this, rows, columns, to);
  } else {
    (element_bytes == 2 ? copy_elements<2> : copy_elements<4>)(*this, rows, columns, to);
  }
}

}  // namespace switchglu::importers
