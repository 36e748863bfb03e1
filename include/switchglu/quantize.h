#pragma once

// Between floating-point weights and MLX's quantized layout. Both directions give the same bits
// on every device. A GPU only launches a kernel on `stream`, so where the CPU refuses a value it
// gives NaN: for the group's scale, or for the weights.

#include <optional>
#include <string>

#include "switchglu/error.h"
#include "switchglu/tensor.h"

namespace switchglu {

struct Quantization {
  std::string mode = "affine";  ///< or "mxfp4", "mxfp8", "nvfp4" or "fp8"
  /// To quantize, both default to the mode's own, which for affine are 64 and 4. To read quantized
  /// weights they come from the shapes, which are refused where they fit several formats.
  std::optional<int> group_size = {};
  std::optional<int> bits = {};
  /// nvfp4 only: the largest magnitude that a weight may have. Without it, that is 2688.
  std::optional<float> global_scale = {};
};

/// Weights [..., K] as a checkpoint's `weight`, `scales` and `biases`.
template <class Void>
struct BasicQuantized {
  BasicTensorView<Void> codes;   ///< uint32 [..., K * bits / 32]
  BasicTensorView<Void> scales;  ///< [..., K / group_size]: floats for affine and fp8, else uint8
  std::optional<BasicTensorView<Void>> biases;  ///< like the scales; affine only
};

using Quantized = BasicQuantized<const void>;
using MutableQuantized = BasicQuantized<void>;

/// The shapes and types that `quantize` needs for such weights. The caller adds the memory.
MutableQuantized quantized_layout(const Shape& shape, DType dtype, const Quantization& config);

/// Refuses weights that are not finite, or that the format cannot reach.
void quantize(const TensorView& w, const MutableQuantized& out, const Quantization& config,
              void* stream = nullptr);

/// The shape that `dequantize` needs.
Shape dequantized_shape(const Quantized& quantized, const Quantization& config);

/// `w` is float32, float16 or bfloat16. Refuses parts that are not finite, as loading does.
void dequantize(const Quantized& quantized, const MutableTensorView& w, const Quantization& config,
                void* stream = nullptr);

}  // namespace switchglu
