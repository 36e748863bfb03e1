#pragma once

// Layers made from a seed, for benchmarks and tests.

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "formats/format.h"
#include "formats/matrix.h"
#include "switchglu/load_options.h"

namespace switchglu {

/// Returns a layer whose three projections share a format. Refuses sizes that it cannot store.
GluSpec make_glu_spec(const Format& format, std::int64_t experts, std::int64_t hidden_size,
                      std::int64_t intermediate_size, bool has_bias = false,
                      Activation activation = {});

/// Random tensors in MLX's layout.
class SyntheticWeights {
 public:
  SyntheticWeights() = default;
  SyntheticWeights(const SyntheticWeights&) = delete;
  SyntheticWeights& operator=(const SyntheticWeights&) = delete;
  ~SyntheticWeights() = default;

  /// Adds the module `name`, scaled to multiply its input's deviation by `gain`. It is one matrix,
  /// without the experts' dimension, unless it `is_stacked`.
  void add_projection(std::string_view name, const MatrixSpec& spec, std::uint64_t seed,
                      bool is_stacked = true, float gain = 1);
  /// Adds values in [0.5, 1.5).
  void add_factors(const std::string& name, DType dtype, const Shape& shape, std::uint64_t seed);
  void add_copy(const std::string& name, DType dtype, const Shape& shape, const void* values);
  /// Gives the tensors under `model` a second name.
  void add_alias(std::string_view name, std::string_view model);

  [[nodiscard]] const Weights& weights() const { return weights_; }

 private:
  std::byte* add_tensor(const std::string& name, DType dtype, const Shape& shape);

  std::vector<std::vector<std::byte>> storage_;
  Weights weights_;
};

/// A layer whose projections keep their input's variance.
class SyntheticGlu : public SyntheticWeights {
 public:
  static constexpr std::string_view kPrefix = "switch_mlp";

  explicit SyntheticGlu(const GluSpec& spec, std::uint64_t seed = 0);

  /// Returns options that load it with its activation.
  [[nodiscard]] LoadOptions options(Device device = {}) const;

 private:
  GluSpec spec_;
};

/// Adds the three projections of the layer `prefix`.
void add_glu(SyntheticWeights& weights, std::string_view prefix, const GluSpec& spec,
             std::uint64_t seed, bool is_stacked = true);

}  // namespace switchglu
