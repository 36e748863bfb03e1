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
  /// Says nothing.
  Config() = default;
  /// Reads config.json, and any settings in a file of the quantizer's own.
  static Config of_model(Json root, Json quantizer = {});
  /// Reads a .safetensors file's metadata.
  static Config of_layer(Json metadata);

  [[nodiscard]] Scheme scheme() const { return Scheme::read(quantization(), quantizer_); }
  /// Refuses an unsupported scheme, before its tensors can be mistaken for something else.
  void check_scheme() const { Scheme::read(quantization(), quantizer_); }

  /// Returns what is declared of the module that goes by any of `names`. Whatever `options` sets
  /// wins.
  [[nodiscard]] DeclaredFormat format(std::span<const std::string> names,
                                      const LoadOptions& options) const;
  [[nodiscard]] const Json& metadata() const { return metadata_; }

 private:
  using ModelConfig::ModelConfig;

  [[nodiscard]] Json quantization() const;
  [[nodiscard]] DeclaredFormat stated_format(std::span<const std::string> names) const;

  Json quantizer_;
  Json metadata_;
};

}  // namespace switchglu
