#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "core/json.h"
#include "families/family.h"
#include "switchglu/load_options.h"

namespace switchglu {

/// A model's config.json, as its family's code reads it. A key is read, and can be refused, only
/// when it is needed.
class ModelConfig {
 public:
  /// Says nothing.
  ModelConfig() = default;
  explicit ModelConfig(Json root);

  /// Returns the first of `keys` that the text model, or else the whole model, has.
  [[nodiscard]] Json find(std::initializer_list<std::string_view> keys) const;
  /// Returns the family's default for `key`, which may be absent.
  [[nodiscard]] Json default_of(std::string_view key) const;
  /// Is like `find`, with the family's default where config.json has none of the keys.
  [[nodiscard]] Json setting(std::initializer_list<std::string_view> keys) const;
  /// Is like `setting`, for a key whose null has a meaning of its own.
  [[nodiscard]] Json find_or_default(std::string_view key) const;
  /// Returns the `model_type`, without any "_text". It is empty if there is none.
  [[nodiscard]] std::string model_type() const;
  [[nodiscard]] const Family& family() const { return find_family(model_type()); }
  /// Returns the family if it `has` some traits. Otherwise it refuses, and lists those that do.
  [[nodiscard]] const Family& family_with(bool (*has)(const Family&),
                                          std::string_view otherwise) const;

  /// Returns whether it was made of a GGUF file, whose tensors are as `GgufTraits` says.
  [[nodiscard]] bool is_gguf() const { return model_["is_gguf"].flag(false); }
  /// Returns whether either level says that the head is the embedding.
  [[nodiscard]] bool ties_embeddings() const;
  /// Returns whether the model gives a learned bias to `module`, as the family's `TensorMap` names
  /// it.
  [[nodiscard]] bool has_bias(std::string_view module) const;
  /// Returns whether the family has `module`, and config.json gives it a shared expert.
  [[nodiscard]] bool has_shared(std::string_view module) const;
  [[nodiscard]] std::optional<int> experts() const;
  [[nodiscard]] std::optional<int> top_k() const;

  /// Returns the activation of the experts that the module `name` is part of. Whatever `options`
  /// sets wins, and then a file's `metadata`. Refuses an activation that is not exactly one of
  /// ours.
  [[nodiscard]] Activation activation(const LoadOptions& options, const Json& metadata,
                                      std::string_view name) const;
  /// Refuses a family whose router is not exactly one of ours.
  [[nodiscard]] RoutingRule routing_rule() const;

 private:
  [[nodiscard]] Activation::Kind stated_activation(std::string_view name) const;

  Json model_;
  Json text_;  ///< the text model's part of that, in a model that has other towers
};

}  // namespace switchglu
