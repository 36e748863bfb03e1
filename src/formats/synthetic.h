#pragma once

// Layers made from a seed, for benchmarks and tests.

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "formats/make_format.h"
#include "formats/stored.h"
#include "switchglu/load_options.h"

namespace switchglu {

/// A layer whose three projections share a format. Refuses widths that it cannot store.
GluSpec make_glu_spec(const Format& format, std::int64_t experts, std::int64_t hidden,
                      std::int64_t width, bool has_bias = false, Activation activation = {});

/// Random weights in MLX's layout, scaled so that a projection keeps its input's variance.
class SyntheticGlu {
 public:
  static constexpr std::string_view kPrefix = "switch_mlp";

  explicit SyntheticGlu(const GluSpec& spec, std::uint64_t seed = 0);
  SyntheticGlu(const SyntheticGlu&) = delete;
  SyntheticGlu& operator=(const SyntheticGlu&) = delete;

  [[nodiscard]] const Weights& weights() const { return weights_; }
  /// Options that load it with its activation.
  [[nodiscard]] LoadOptions options(Device device = {}) const;

 private:
  void add_projection(std::string_view name, const MatrixSpec& spec, std::uint64_t seed);
  std::byte* add_tensor(const std::string& name, DType dtype, const Shape& shape);

  Activation activation_;
  std::vector<std::vector<std::byte>> storage_;
  Weights weights_;
};

}  // namespace switchglu
