#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/module.h"
#include "formats/stored_layer.h"

namespace switchglu {

/// Returns `wanted`, or else all of `name`'s `count` experts. Refuses a range that is not among
/// them.
ExpertRange choose_experts(const std::optional<ExpertRange>& wanted, std::int64_t count,
                           std::string_view name);

/// Returns a text that is the same for modules of one format, which can be in one `Projection`.
std::string format_key(const Module& module);

/// One projection of some experts. Their tensors must outlive it, and what it reads.
class Projection {
 public:
  // These check all that does not depend on the format.
  /// Takes one module for each expert.
  explicit Projection(std::vector<Module> modules);
  Projection(const Module& stack, const std::optional<ExpertRange>& wanted);

  /// Returns the stack, or the first expert's, which the others match in types and shapes.
  [[nodiscard]] const Module& module() const { return modules_->front(); }
  /// The count includes those of a stack that are not wanted.
  [[nodiscard]] std::int64_t stored_experts() const;
  [[nodiscard]] std::int64_t rows() const { return module().weight->shape[-2]; }

  /// Solves the format, reading none of the tensors' data.
  [[nodiscard]] MatrixSpec describe(const DeclaredFormat& declared, const Columns& columns) const;
  /// Returns [wanted experts, columns]. An expert without an order of its own has the natural one.
  [[nodiscard]] std::vector<std::int32_t> column_order(std::int64_t columns) const;
  /// Reading an expert from the result checks its values, and converts those that are not in the
  /// unpacked layout. `spec` is `describe`'s.
  [[nodiscard]] StoredProjection read(const MatrixSpec& spec) const;

 private:
  std::shared_ptr<const std::vector<Module>> modules_;
  std::int64_t stacked_ = 1;  ///< matrices in each module
  ExpertRange wanted_;
};

}  // namespace switchglu
