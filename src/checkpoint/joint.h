#pragma once

#include "checkpoint/config.h"
#include "checkpoint/names.h"
#include "formats/stored.h"

namespace switchglu {

/// Unquantized experts with gate and up in one tensor, as Hugging Face checkpoints have them:
///
///     plain         gate_up [E, 2I, H], gate's half first     down [E, H, I]
///     transposed    gate_up [E, H, 2I]                        down [E, I, H]
///
/// The two shapes together tell which. In gpt-oss, gate and up take turns.
class JointLayer {
 public:
  /// Checks shapes and types. `weights` must outlive the layer.
  JointLayer(const Weights& weights, JointNames names, const Config& config,
             const LoadOptions& options);

  [[nodiscard]] const GluSpec& spec() const { return spec_; }
  /// Checks the values, and copies those that are not in MLX's order.
  [[nodiscard]] StoredGlu read() const;

 private:
  /// Rows `first`, `first + step` and so on of each expert's matrix in `tensor`.
  struct Rows {
    const TensorView& tensor;
    const TensorView* bias;
    std::int64_t first, step;
  };

  [[nodiscard]] StoredProjection take(const MatrixSpec& spec, const Rows& rows) const;

  JointNames names_;
  const TensorView& gate_up_;
  const TensorView& down_;
  const TensorView* gate_up_bias_;
  const TensorView* down_bias_;
  bool is_transposed_ = false;
  bool is_interleaved_;
  GluSpec spec_;
};

}  // namespace switchglu
