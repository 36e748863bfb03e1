#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "tests/support/target.h"

namespace switchglu::test {

/// Synthetic weights that are multiplied by powers of two.
class RescaledGlu {
 public:
  explicit RescaledGlu(const GluSpec& spec) : synthetic_(spec), weights_(synthetic_.weights()) {}

  /// `power(row, column)` is for a weight, or for a group if there are scales.
  template <class Power>
  void rescale(const std::string& projection, const Power& power) {
    const std::string module = "switch_mlp." + projection;
    for (const char* part : {".scales", ".biases", ".weight"}) {
      const auto found = weights_.find(module + part);
      if (found == weights_.end()) continue;
      if (found->first.ends_with(".weight") && weights_.contains(module + ".scales")) continue;
      TensorView& tensor = found->second;
      std::byte* scaled = storage_.emplace_back(tensor.bytes()).data();
      for (std::int64_t i = 0; i < tensor.shape.elements(); ++i) {
        const int exponent = power(i / tensor.shape[-1], i % tensor.shape[-1]);
        if (is_float(tensor.dtype)) {
          const float value = read_float(tensor.data, tensor.dtype, i);
          write_float(scaled, tensor.dtype, i, std::ldexp(value, exponent));
        } else {  // E8M0
          const int biased = static_cast<const std::uint8_t*>(tensor.data)[i];
          scaled[i] = static_cast<std::byte>(biased + exponent);
        }
      }
      tensor.data = scaled;
    }
  }

  [[nodiscard]] const Weights& weights() const { return weights_; }
  [[nodiscard]] LoadOptions options() const { return synthetic_.options(); }

 private:
  SyntheticGlu synthetic_;
  Weights weights_;
  std::vector<std::vector<std::byte>> storage_;
};

}  // namespace switchglu::test
