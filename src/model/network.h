#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "backend/residual.h"
#include "checkpoint/checkpoint.h"
#include "layer/block.h"
#include "model/architecture.h"
#include "model/generation_config.h"
#include "switchglu/model.h"

namespace switchglu::model {

struct StoredLayer;

struct Layer {
  Layer(const StoredLayer& stored, const LoadOptions& options);

  /// One matrix for queries, keys and values, or one for each.
  [[nodiscard]] std::span<const PackedMatrix> inward() const {
    return std::span(attention.matrices).first(attention.matrices.size() - 1);
  }
  [[nodiscard]] const PackedMatrix& outward() const { return attention.matrices.back(); }

  PackedBuffer attention;
  // Among its floats, or null.
  const float* attention_norm = nullptr;
  const float* block_norm = nullptr;
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;
  const float* sinks = nullptr;
  Block block;
};

/// A model's weights on its device, and all else that its checkpoint says.
struct Network {
  Network(const Checkpoint& checkpoint, const ModelOptions& options);

  [[nodiscard]] std::size_t weight_bytes() const;
  [[nodiscard]] std::size_t token_bytes() const;

  Architecture architecture;
  GenerationConfig defaults;
  Device device;
  DType dtype = DType::kFloat32;
  bool batch_invariant;

  /// In MLX's layout, whose rows can be looked up. A tied head is a second copy.
  GroupsToDequantize embedding;
  std::shared_ptr<void> embedding_memory;
  std::size_t embedding_bytes = 0;
  std::vector<Layer> layers;
  PackedBuffer head;  ///< its floats are the final norm's, times the scale of the logits
};

/// Refuses `bytes` that the device does not have, for `what`.
void check_room(std::string_view what, std::size_t bytes, Device device);

}  // namespace switchglu::model

namespace switchglu {

struct Model::State : model::Network {
  using Network::Network;
};

}  // namespace switchglu
