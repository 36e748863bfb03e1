#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "checkpoint/json.h"
#include "checkpoint/scheme.h"
#include "switchglu/load_options.h"
#include "switchglu/routing_rule.h"

namespace switchglu {

/// What is said about a module's format. The tensors' shapes supply the rest.
struct DeclaredFormat {
  std::optional<std::string> mode = {};
  std::optional<int> group_size = {};
  std::optional<int> bits = {};
};

/// What a checkpoint says about itself. A key is read, and can be refused, only when it is needed.
class Config {
 public:
  /// Says nothing.
  Config() = default;
  /// From config.json, and any settings in a file of the quantizer's own.
  static Config of_model(Json root, Json quantizer = {});
  /// From a .safetensors file's metadata.
  static Config of_layer(Json metadata);

  /// The first of `keys` that the text model, or else the whole model, has.
  [[nodiscard]] Json find(std::initializer_list<std::string_view> keys) const;
  /// The `model_type`, without any "_text". Empty if there is none.
  [[nodiscard]] std::string family() const;
  /// Whether either level says that the head is the embedding.
  [[nodiscard]] bool ties_embeddings() const;

  [[nodiscard]] Scheme scheme() const { return Scheme::read(quantization(), quantizer_); }
  /// Refuses an unsupported scheme, before its tensors can be mistaken for something else.
  void check_scheme() const { Scheme::read(quantization(), quantizer_); }

  /// For the module that goes by any of `names`. Whatever `options` sets wins, here and below.
  [[nodiscard]] DeclaredFormat format(std::span<const std::string> names,
                                      const LoadOptions& options) const;
  /// Of the experts that the module `name` is part of. Refuses one that is not exactly one of ours.
  [[nodiscard]] Activation activation(const LoadOptions& options, std::string_view name = {}) const;

  [[nodiscard]] std::optional<int> experts() const;
  [[nodiscard]] std::optional<int> top_k() const;
  /// Refuses a family whose router is not exactly one of ours.
  [[nodiscard]] RoutingRule routing_rule() const;

  /// The parts without which a block of the family would still run, but compute something else.
  struct RequiredParts {
    bool biases = false;  ///< of the router and of every projection
    bool selection_bias = false;
    bool shared_expert = false;
    bool shared_gate = false;
  };
  [[nodiscard]] RequiredParts required_parts() const;

 private:
  [[nodiscard]] Json quantization() const;
  [[nodiscard]] DeclaredFormat stated_format(std::span<const std::string> names) const;
  [[nodiscard]] Activation::Kind stated_activation(std::string_view name) const;

  Json model_;
  Json text_;  ///< the text model's part of that, in a model that has other towers
  Json quantizer_;
  Json metadata_;
};

}  // namespace switchglu
