#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/mlx_format.h"
#include "checkpoint/names.h"
#include "formats/stored.h"

namespace switchglu::mlx {

/// The tensors of one projection of every expert, in MLX's layout.
class Projection {
 public:
  /// Checks all that does not depend on the format. `weights` must outlive the projection.
  Projection(const Weights& weights, const ProjectionNames& names);

  /// The only module, or the first expert's, which the others match in types and shapes.
  [[nodiscard]] const Module& module() const { return modules_.front(); }
  [[nodiscard]] std::int64_t experts() const;
  [[nodiscard]] std::int64_t rows() const { return module().weight->shape[-2]; }

  /// Solves the format, reading none of the tensors' data.
  [[nodiscard]] MatrixSpec describe(const DeclaredFormat& declared, const Columns& columns) const;
  /// Checks the values and points at each expert's. `spec` is what `describe` gave.
  [[nodiscard]] StoredProjection read(const MatrixSpec& spec) const;

 private:
  std::vector<Module> modules_;
  std::int64_t experts_per_module_ = 1;
};

}  // namespace switchglu::mlx
