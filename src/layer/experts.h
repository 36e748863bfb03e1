#pragma once

#include <span>
#include <string>

#include "layer/arguments.h"
#include "layer/planner.h"
#include "switchglu/load_options.h"

namespace switchglu {

/// A layer over packed weights that somebody else owns: all of a `SwitchGLU`, or part of a block.
class Experts {
 public:
  /// `matrices` start with gate, up and down.
  Experts(std::span<const PackedMatrix> matrices, const Activation& activation,
          const LoadOptions& options);

  /// The same over other copies of them.
  [[nodiscard]] Experts over(std::span<const PackedMatrix> matrices) const;

  [[nodiscard]] Request request(std::int64_t tokens, int top_k, DType dtype,
                                const Options& options) const {
    return {tokens, top_k, dtype, device(), batch_invariant_, options};
  }
  [[nodiscard]] Plan plan(std::int64_t tokens, int top_k, DType dtype,
                          const Options& options) const;
  void forward(const Arguments& arguments, const Context& context, const Options& options) const;

  [[nodiscard]] const GluSpec& spec() const { return spec_; }
  [[nodiscard]] Device device() const { return signature_.device; }
  [[nodiscard]] std::string describe() const;

 private:
  PackedGlu weights_;
  GluSpec spec_;
  Signature signature_;
  bool batch_invariant_;
};

/// Such as "128 x 768 x 2048 in mxfp4 with a bias".
std::string to_string(const MatrixSpec& spec);

}  // namespace switchglu
