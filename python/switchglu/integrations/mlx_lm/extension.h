#pragma once

// The interface between `_core`, which knows no MLX, and extension.cpp, which knows no switchglu.

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

namespace switchglu::mlx_extension {

/// The address of an `mlx::core::array`.
using Array = void*;

/// Where MLX computes: a GPU's index, or `kCpu`.
using Place = int;
inline constexpr Place kCpu = -1;

struct Layout {
  std::string_view dtype;
  std::span<const int> shape;
};

/// Adds a `CUfunction` of one argument to MLX's CUDA graph, after the call's earlier ones.
using AddKernel =
    std::function<void(void* function, std::array<int, 3> blocks, std::array<int, 3> threads,
                       int shared_bytes, const void* argument)>;

/// A call of a layer, which MLX makes when it evaluates the result.
struct Call {
  Place place = kCpu;
  std::size_t bytes = 0;  ///< of `memory`, which starts with the result
  std::function<void(const void* x, const void* indices, void* memory, const AddKernel& add)>
      launch;
};

struct Functions {
  Layout (*layout)(Array array);
  /// The array must be evaluated and contiguous.
  const void* (*data)(Array array, Place place);
  /// Returns memory that MLX accounts for, and that any stream may use.
  std::shared_ptr<void> (*allocate)(std::size_t bytes, Place place);
  /// Makes `y` the call's lazy result, of x's type and of the shape [..., k, H].
  void (*defer)(Call call, Array x, Array indices, Array y);
};

}  // namespace switchglu::mlx_extension
