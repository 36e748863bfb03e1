#pragma once

// A checkpoint's tensors as the parts of a model, validated, and quantized if that is asked for.

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/import_block.h"
#include "families/model_spec.h"
#include "nn/quantization.h"
#include "switchglu/model.h"

namespace switchglu::nn {

struct StoredAttention {
  std::vector<StoredProjection> qkv_proj;  ///< one for all three, where they can be stacked
  StoredProjection o_proj;
  std::vector<float> q_norm, k_norm, sinks;  ///< empty where the family has none
};

/// What it returns points into the checkpoint.
class Loader {
 public:
  /// Refuses a tensor of the text model for which its family has no place.
  Loader(const Checkpoint& checkpoint, const ModelOptions& options);

  [[nodiscard]] const ModelSpec& spec() const { return spec_; }
  /// Returns about what all the parts will take on the device.
  [[nodiscard]] std::size_t estimate_bytes() const;
  /// Returns the type of the norms.
  [[nodiscard]] DType dtype() const;

  [[nodiscard]] StoredProjection embedding() const;
  /// Returns nothing where the head is the embedding.
  [[nodiscard]] std::optional<StoredProjection> head() const;
  [[nodiscard]] std::vector<float> final_norm() const;
  /// Returns a layer's two norms, one after the other.
  [[nodiscard]] std::vector<float> norms(int layer) const;
  // Each kind of mixer and of feed-forward has an overload.
  [[nodiscard]] StoredAttention read(int layer, const AttentionSpec& spec) const;
  [[nodiscard]] StoredGlu read(int layer, const MlpSpec& spec) const;
  [[nodiscard]] StoredBlock read(int layer, const MoeSpec& spec) const;

 private:
  [[nodiscard]] bool has(std::string_view prefix) const;
  [[nodiscard]] std::string first_present(std::span<const char* const> names) const;
  [[nodiscard]] std::string layer_name(int index) const;
  [[nodiscard]] std::string feed_forward_name(int index) const;
  void check_all_known() const;

  [[nodiscard]] StoredProjection matrix(const std::string& name, int rows, int columns) const;
  [[nodiscard]] StoredProjection converted(TensorRole role, std::string_view name,
                                           StoredProjection projection) const;
  [[nodiscard]] StoredGlu converted(TensorRole role, std::string_view name, StoredGlu glu) const;
  [[nodiscard]] TensorRole role_of(std::string_view tensor) const;

  const Checkpoint& checkpoint_;
  std::string body_;              ///< what holds the embedding, the layers and the final norm
  std::string embedding_, head_;  ///< the same name where they are tied
  ModelSpec spec_;
  std::optional<Quantizer> quantizer_;
};

}  // namespace switchglu::nn
