#pragma once

#include <memory>

#include "backend/stream.h"
#include "formats/stored.h"
#include "switchglu/quantize.h"

namespace switchglu::model {

/// Quantizes a checkpoint's matrices on a device, one at a time, into host memory. Like MLX, it
/// leaves those whose rows are not whole groups.
class Quantizer {
 public:
  /// Refuses a format that there is not.
  Quantizer(Quantization how, Device device);

  /// Of unquantized matrices.
  [[nodiscard]] std::size_t bytes_of(const TensorView& matrices) const;
  [[nodiscard]] StoredProjection operator()(const StoredProjection& projection) const;

 private:
  Quantization how_;
  Device device_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace switchglu::model
