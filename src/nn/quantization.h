#pragma once

// The format that each matrix of a model gets. `switchglu quantize`, `Model::load` and `patch` all
// ask this policy, so they quantize a model alike.

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "ops/backend.h"
#include "switchglu/quantize.h"

namespace switchglu::nn {

enum class TensorRole : std::uint8_t {
  kExperts,    ///< a projection of the routed experts
  kMlp,        ///< a projection of a dense MLP or of a shared expert
  kAttention,  ///< any projection of the token mixer
  kRouter,     ///< a router, or a shared expert's gate
  kEmbedding,
  kHead,
  kTiedEmbedding,  ///< an embedding that is also the head
  kResidualGate,   ///< a projection of a hyper-connection
  kNgramTable,     ///< which only the converter quantizes, since a model leaves it in its file
};

/// Reads a name such as "tied_embedding".
TensorRole parse_tensor_role(std::string_view name);

class QuantizationPolicy {
 public:
  /// `family` is config.json's `model_type`. Refuses a format that does not exist.
  QuantizationPolicy(const Quantization& requested, std::string_view family);

  /// Returns the format for a matrix with rows of `columns` weights, or nothing if it stays as it
  /// is. Affine scales are of `dtype`. Refuses experts that cannot be quantized, calling them
  /// `name`.
  [[nodiscard]] std::optional<Format> format_for(TensorRole role, std::string_view name,
                                                 std::int64_t columns, DType dtype) const;

 private:
  [[nodiscard]] int min_bits(TensorRole role) const;

  Quantization requested_;
  bool is_sensitive_;
};

/// Refuses the tensor `name` if quantizing it left a relative L2 `error` far above what `format`
/// normally gives. That happens when its scales cannot represent the weights' magnitude.
void check_quantization_error(std::string_view name, const Format& format, bool has_global_scale,
                              double error);

/// Quantizes a checkpoint's matrices on a device, one at a time, into host memory.
class Quantizer {
 public:
  /// `dtype` is the model's type. As in `switchglu quantize`, affine scales have that type, and
  /// weights of another are rounded to it first.
  Quantizer(QuantizationPolicy policy, DType dtype, Device device);

  /// Returns the bytes that unquantized `matrices` will take.
  [[nodiscard]] std::size_t bytes_of(TensorRole role, const TensorView& matrices) const;
  /// Returns `projection` in the format that the policy gives it. A refusal calls it `name`.
  [[nodiscard]] StoredProjection operator()(TensorRole role, std::string_view name,
                                            const StoredProjection& projection) const;

 private:
  QuantizationPolicy policy_;
  DType dtype_;
  Device device_;
  std::shared_ptr<Stream> stream_;
};

}  // namespace switchglu::nn
