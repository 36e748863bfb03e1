#pragma once

// The format that each matrix of a model gets. `switchglu quantize`, `Model::load` and `patch` all
// ask this policy, so they quantize a model alike.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "formats/format.h"
#include "switchglu/quantize.h"

namespace switchglu::model {

enum class TensorRole : std::uint8_t {
  kExperts,          ///< a projection of the routed experts
  kMlp,              ///< a projection of a dense MLP or of a shared expert
  kAttention,        ///< any projection of the token mixer but `o_proj`
  kAttentionOutput,  ///< `o_proj`
  kRouter,           ///< a router, or a shared expert's gate
  kEmbedding,
  kHead,
  kTiedEmbedding,  ///< an embedding that is also the head
};

/// Reads a name such as "attention_output".
TensorRole parse_tensor_role(std::string_view name);

class QuantizationPolicy {
 public:
  /// `family` is config.json's `model_type`. Refuses a format that does not exist.
  QuantizationPolicy(const Quantization& requested, std::string_view family);

  /// The format for a matrix with rows of `columns` weights, or nothing if it stays as it is.
  /// Affine scales are of `dtype`. Refuses experts that cannot be quantized, calling them `name`.
  [[nodiscard]] std::optional<Format> format_for(TensorRole role, std::string_view name,
                                                 std::int64_t columns, DType dtype) const;

 private:
  [[nodiscard]] int min_bits(TensorRole role) const;

  Quantization requested_;
  std::string family_;
};

/// Refuses the tensor `name` if quantizing it left a relative L2 `error` far above what `format`
/// normally gives. That happens when its scales cannot represent the weights' magnitude.
void check_quantization_error(std::string_view name, const Format& format, bool has_global_scale,
                              double error);

}  // namespace switchglu::model
