#pragma once

#include <memory>
#include <string_view>

#include "backend/stream.h"
#include "formats/stored_layer.h"
#include "model/quantization_policy.h"

namespace switchglu::model {

/// Quantizes a checkpoint's matrices on a device, one at a time, into host memory.
class Quantizer {
 public:
  /// `dtype` is the model's type. As in `switchglu quantize`, affine scales have that type, and
  /// weights of another are rounded to it first.
  Quantizer(QuantizationPolicy policy, DType dtype, Device device);

  /// The bytes that unquantized `matrices` will take.
  [[nodiscard]] std::size_t bytes_of(TensorRole role, const TensorView& matrices) const;
  /// Returns `projection` in the format that the policy gives it. A refusal calls it `name`.
  [[nodiscard]] StoredProjection operator()(TensorRole role, std::string_view name,
                                            const StoredProjection& projection) const;

 private:
  QuantizationPolicy policy_;
  DType dtype_;
  Device device_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace switchglu::model
