#include "model/network.h"

#include <array>
#include <utility>

#include "core/arena.h"
#include "core/refuse.h"
#include "layer/backends.h"
#include "layer/operands.h"
#include "model/reader.h"

namespace switchglu::model {
namespace {

void upload_embedding(Network& network, const StoredProjection& table) {
  const Backend& backend = backend_for(network.device);
  const MatrixSpec& spec = table.spec;
  Arena sizes;
  for (const auto& [part, row_bytes] : parts_of(spec)) sizes.take<std::byte>(spec.rows * row_bytes);
  network.embedding_bytes = sizes.used();
  network.embedding_memory = backend.allocate(sizes.used());
  const HostMatrix matrix = table.read(0);
  network.embedding = {spec.format, matrix.view()};
  Arena arena(network.embedding_memory.get());
  for (const auto& [part, row_bytes] : parts_of(spec)) {
    auto* to = arena.take<std::byte>(spec.rows * row_bytes);
    if (row_bytes > 0) backend.upload(to, matrix.*part, spec.rows * row_bytes);
    network.embedding.stored.*part = to;
  }
}

}  // namespace

Layer::Layer(const StoredLayer& stored, const LoadOptions& options) : block(stored.block, options) {
  const std::array lists{std::pair{&attention_norm, &stored.attention_norm},
                         std::pair{&block_norm, &stored.block_norm},
                         std::pair{&query_norm, &stored.query_norm},
                         std::pair{&key_norm, &stored.key_norm}, std::pair{&sinks, &stored.sinks}};
  std::vector<float> floats;
  for (const auto& [pointer, list] : lists) floats.insert(floats.end(), list->begin(), list->end());
  attention = pack(stored.projections, options, floats);

  const float* next = attention.floats;
  for (const auto& [pointer, list] : lists) {
    if (!list->empty()) *pointer = std::exchange(next, next + list->size());
  }
}

Network::Network(const Checkpoint& checkpoint, const ModelOptions& options)
    : architecture(checkpoint.config()),
      defaults(checkpoint, architecture),
      device(options.device),
      batch_invariant(options.batch_invariant) {
  const Reader reader(checkpoint, architecture, options);
  dtype = options.dtype.value_or(device == Device::cpu() ? DType::kFloat32 : reader.dtype());
  check_float("dtype", dtype);
  check_room("the model's weights", reader.estimate_bytes(), device);

  const LoadOptions placement{.device = device, .batch_invariant = batch_invariant};
  {
    const StoredProjection table = reader.embedding();
    upload_embedding(*this, table);
    std::vector<float> norm = reader.final_norm();
    const StoredProjection output = reader.head().value_or(table);
    if (output.spec.has_bias && architecture.logit_scale != 1) {
      refuse("lm_head.bias has no place in a model that scales its logits");
    }
    for (float& weight : norm) weight *= architecture.logit_scale;
    head = pack({&output, 1}, placement, norm);
  }
  for (int index = 0; index < architecture.layers(); ++index) {
    checkpoint.release();
    layers.emplace_back(reader.layer(index), placement);
    if (options.progress) options.progress(index + 1, architecture.layers());
  }
}

std::size_t Network::weight_bytes() const {
  std::size_t bytes = embedding_bytes + head.bytes;
  for (const Layer& layer : layers) bytes += layer.attention.bytes + layer.block.weight_bytes();
  return bytes;
}

std::size_t Network::token_bytes() const {
  std::size_t bytes = head.matrices.front().spec.expert_bytes();
  for (const Layer& layer : layers) {
    for (const PackedMatrix& matrix : layer.attention.matrices) bytes += matrix.spec.expert_bytes();
    bytes += layer.block.token_bytes();
  }
  return bytes;
}

void check_room(std::string_view what, std::size_t bytes, Device device) {
  const std::size_t free = backend_for(device).free_bytes();
  if (bytes <= free) return;
  refuse("{} would take {:.2f} GB, but {} has {:.2f} GB free", what,
         1e-9 * static_cast<double>(bytes), to_string(device), 1e-9 * static_cast<double>(free));
}

}  // namespace switchglu::model
