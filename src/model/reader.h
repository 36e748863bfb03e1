#pragma once

// A checkpoint's tensors as the parts of a model, validated, and quantized if that is asked for.

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/import_block.h"
#include "model/architecture.h"
#include "model/quantizing.h"
#include "switchglu/model.h"

namespace switchglu::model {

struct StoredLayer {
  /// Those for queries, keys and values, stacked if they can be. The last makes the output.
  std::vector<StoredProjection> projections;
  std::vector<float> attention_norm, block_norm;
  std::vector<float> query_norm, key_norm, sinks;  ///< empty where the family has none
  /// A dense layer's has one expert.
  StoredBlock block;
};

/// What it gives points into the checkpoint.
class Reader {
 public:
  /// Refuses a tensor of the text model for which the architecture has no place.
  Reader(const Checkpoint& checkpoint, const Architecture& architecture,
         const ModelOptions& options);

  /// About what all the parts will take on the device.
  [[nodiscard]] std::size_t estimate_bytes() const;
  /// That of the norms.
  [[nodiscard]] DType dtype() const;

  [[nodiscard]] StoredProjection embedding() const;
  [[nodiscard]] StoredLayer layer(int index) const;
  [[nodiscard]] std::vector<float> final_norm() const;
  /// Nothing where it is the embedding.
  [[nodiscard]] std::optional<StoredProjection> head() const;

 private:
  [[nodiscard]] bool has(std::string_view prefix) const;
  [[nodiscard]] std::string layer_name(int index) const;
  [[nodiscard]] std::string block_name(int index) const;
  void check_all_known() const;

  [[nodiscard]] StoredProjection matrix(const std::string& name, int rows, int columns) const;
  [[nodiscard]] std::vector<float> head_norm(const std::string& name, int heads) const;
  [[nodiscard]] StoredBlock block(const std::string& name) const;
  [[nodiscard]] StoredProjection converted(TensorRole role, std::string_view name,
                                           StoredProjection projection) const;
  [[nodiscard]] TensorRole role_of(std::string_view tensor) const;

  const Checkpoint& checkpoint_;
  const Architecture& architecture_;
  std::string body_;              ///< what holds the embedding, the layers and the final norm
  std::string embedding_, head_;  ///< the same name where they are tied
  std::optional<Quantizer> quantizer_;
};

}  // namespace switchglu::model
