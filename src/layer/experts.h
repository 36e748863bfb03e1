#pragma once

#include <span>
#include <string>
#include <vector>

#include "layer/banks.h"
#include "switchglu/load_options.h"

namespace switchglu {

/// What `Experts` needs packed: gate, up and down of each bank in turn.
std::vector<StoredProjection> projections_to_pack(const StoredGlu& layer);

/// A layer over packed weights that somebody else owns: all of a `SwitchGLU`, or part of a block.
class Experts {
 public:
  /// `matrices` are `projections_to_pack`, and `maps` are `bank_maps`, on the device.
  Experts(std::span<const PackedMatrix> matrices, const std::int32_t* maps,
          const Activation& activation, const LoadOptions& options);

  /// The same over other copies of them.
  [[nodiscard]] Experts over(std::span<const PackedMatrix> matrices,
                             const std::int32_t* maps) const;

  [[nodiscard]] Request request(std::int64_t tokens, int top_k, DType dtype,
                                const Options& options) const {
    return {tokens, top_k, dtype, device(), batch_invariant_, options};
  }
  [[nodiscard]] Plan plan(std::int64_t tokens, int top_k, DType dtype,
                          const Options& options) const;
  /// The plan's, without allocating.
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t tokens, int top_k, DType dtype,
                                            const Options& options) const;
  void forward(const Arguments& arguments, const Context& context, const Options& options) const;

  /// The packed memory must outlive the result.
  [[nodiscard]] StoredGlu unpack() const;

  [[nodiscard]] std::int64_t count() const { return signature_.experts; }
  [[nodiscard]] std::int64_t hidden() const { return signature_.in_features; }
  [[nodiscard]] std::int64_t width() const { return banks_.specs.front().width(); }
  [[nodiscard]] Activation activation() const { return banks_.specs.front().activation; }
  /// The average expert's.
  [[nodiscard]] std::int64_t expert_bytes() const;
  [[nodiscard]] std::size_t matrix_count() const { return 3 * banks_.specs.size(); }
  [[nodiscard]] Device device() const { return signature_.device; }
  [[nodiscard]] std::string describe() const;

 private:
  Banks banks_;
  Signature signature_;
  bool batch_invariant_;
};

/// Such as "128 x 768 x 2048 in mxfp4 with a bias".
std::string to_string(const MatrixSpec& spec);

}  // namespace switchglu
