#pragma once

// What every importer returns: a module's format, and its arrays in the unpacked layout. Making one
// reads next to no data, since whatever must be rearranged is only described.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "formats/format.h"

namespace switchglu {

/// A tensor that a module may have.
struct Part {
  std::string name;  ///< of the checkpoint's tensor that it comes from
  std::optional<TensorView> tensor = {};
  /// If set, the tensor has no data, and this writes a stack's matrix number `index` on its device.
  std::function<void(std::int64_t index, std::byte* to)> convert = {};
  /// If not 0, the matrices lie so many bytes apart.
  std::int64_t stride = 0;

  explicit operator bool() const { return tensor.has_value(); }
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): like a pointer, it is the caller who checks
  const TensorView& operator*() const { return *tensor; }
  const TensorView* operator->() const { return &**this; }
};

/// One matrix, or a stack of them.
struct Module {
  enum class Global : std::uint8_t { kLargestWeight, kFactor, kDivisor };

  Part weight;             ///< [..., rows, columns], or the rows' bit streams in any element type
  Part scales = {};        ///< [..., rows, groups], exactly where the module is quantized
  Part offsets = {};       ///< like the scales
  Part bias = {};          ///< [..., rows], learned
  Part global_scale = {};  ///< one, or one for each matrix
  Global global = Global::kLargestWeight;  ///< what that scale is
  /// Only MLX's importer leaves these open, to be solved from the shapes of the whole layer.
  std::optional<Format> format = {};
  std::optional<std::int64_t> columns = {};
  /// [..., columns], or empty for the natural order. See `StoredProjection::column_order`.
  std::vector<std::int32_t> column_order = {};
};

/// The number of inputs that another tensor says a module has.
struct Columns {
  std::int64_t count = 0;
  std::string origin;  ///< for messages, such as "the rows of down_proj.weight"
};

}  // namespace switchglu
