#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "checkpoint/scheme.h"
#include "families/model_config.h"

namespace switchglu {

/// What is said about a module's format. The tensors' shapes supply the rest.
struct DeclaredFormat {
  std::optional<std::string> mode = {};
  std::optional<int> group_size = {};
  std::optional<int> bits = {};
};

/// What a checkpoint says about its model, and about how that is quantized.
class Config : public ModelConfig {
 public:
  /// Says nothing, as for a caller's own tensors.
  Config() = default;
  /// Reads config.json, and any settings in a file of the quantizer's own.
  static Config of_model(Json root, Json quantizer = {});
  /// Reads a .safetensors file's metadata.
  static Config of_layer(Json metadata);

  /// Returns this with the `quantization_config` and the order of gate and up that `options` has.
  [[nodiscard]] Config with(const LoadOptions& options) const;

  [[nodiscard]] Scheme scheme() const;
  /// Refuses an unsupported scheme, before its tensors can be mistaken for something else.
  void check_scheme() const { Scheme::read(quantization(), quantizer_); }

  /// Returns what is declared of the module that goes by any of `names`. Whatever `options` sets
  /// wins.
  [[nodiscard]] DeclaredFormat format(std::span<const std::string> names,
                                      const LoadOptions& options) const;
  /// Returns whether the rows of the fused tensor `gate_up` alternate. Refuses an unknown order.
  [[nodiscard]] bool is_interleaved(std::string_view gate_up, bool has_bias) const;
  [[nodiscard]] const Json& metadata() const { return metadata_; }

 private:
  using ModelConfig::ModelConfig;

  [[nodiscard]] Json quantization() const;
  [[nodiscard]] DeclaredFormat stated_format(std::span<const std::string> names) const;

  Json quantizer_;
  Json metadata_;
  bool is_of_files_ = false;
  std::optional<Json> given_quantization_;
  std::optional<bool> given_interleaved_;
};

}  // namespace switchglu
