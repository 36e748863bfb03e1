#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "switchglu/error.h"
#include "switchglu/load_options.h"
#include "switchglu/plan.h"
#include "switchglu/tensor.h"

namespace switchglu {

/// One projection of every expert: y[t, j] = W_e x[t] + bias_e, where e = indices[t, j].
/// It is immutable and shares its weights, like `SwitchGLU`.
class SwitchLinear {
 public:
  /// Loads `name`.weight and its companions. Quantized weights need `options.group_size` or
  /// `options.bits` unless the mode fixes them, since one matrix's shapes give only their product.
  static SwitchLinear from_weights(const Weights& weights, std::string_view name,
                                   const LoadOptions& options = {});

  [[nodiscard]] Plan plan(std::int64_t tokens, int top_k, DType dtype = DType::kFloat32,
                          const Options& options = Options::from_environment()) const;

  /// Computes `y`, [..., k, out] of `x`'s type.
  ///
  /// @param x        [..., in], shared by a token's experts, or [..., k, in], a row for each
  /// @param indices  [..., k]; an id outside [0, E) gives a row of zeros
  void forward(const TensorView& x, const TensorView& indices, const MutableTensorView& y,
               const Context& context, const Options& options = Options::from_environment()) const;

  [[nodiscard]] std::int64_t num_experts() const;
  [[nodiscard]] std::int64_t in_features() const;
  [[nodiscard]] std::int64_t out_features() const;
  [[nodiscard]] Device device() const;

 private:
  struct State;
  explicit SwitchLinear(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

}  // namespace switchglu
