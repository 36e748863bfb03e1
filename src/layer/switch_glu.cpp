#include "switchglu/switch_glu.h"

#include <utility>

#include "checkpoint/export.h"
#include "checkpoint/import.h"
#include "layer/experts.h"
#include "layer/packing.h"

namespace switchglu {

struct SwitchGLU::State {
  State(const StoredGlu& stored, const LoadOptions& options)
      : buffer(pack(projections_to_pack(stored), options, {}, bank_maps(stored))),
        experts(buffer.matrices, buffer.integers, stored.activation, options) {}
  State(const State& model, const void* weights)
      : buffer(model.buffer.relocated(weights)),
        experts(model.experts.over(buffer.matrices, buffer.integers)) {}

  PackedBuffer buffer;
  Experts experts;
};

SwitchGLU::SwitchGLU(std::shared_ptr<const State> state) : state_(std::move(state)) {}

SwitchGLU SwitchGLU::load(const std::filesystem::path& path, std::string_view prefix,
                          const LoadOptions& options) {
  const Checkpoint checkpoint(path);
  return SwitchGLU(checkpoint.read_consistently(
      [&] { return std::make_shared<State>(import_glu(checkpoint, prefix, options), options); }));
}

SwitchGLU SwitchGLU::from_weights(const Weights& weights, std::string_view prefix,
                                  const LoadOptions& options) {
  return SwitchGLU(std::make_shared<State>(import_glu(weights, prefix, options), options));
}

Plan SwitchGLU::plan(std::int64_t tokens, int top_k, DType dtype, const Options& options) const {
  return state_->experts.plan(tokens, top_k, dtype, options);
}

void SwitchGLU::forward(const TensorView& x, const TensorView& indices,
                        const std::optional<TensorView>& scores, const MutableTensorView& y,
                        const Context& context, const Options& options) const {
  state_->experts.forward({x, indices, scores, y}, context, options);
}

SwitchGLU SwitchGLU::relocated(const void* weights) const {
  return SwitchGLU(std::make_shared<State>(*state_, weights));
}

OwnedWeights SwitchGLU::unpack() const { return export_glu(state_->experts.unpack()); }

std::int64_t SwitchGLU::num_experts() const { return state_->experts.count(); }
std::int64_t SwitchGLU::hidden_size() const { return state_->experts.hidden(); }
std::int64_t SwitchGLU::intermediate_size() const { return state_->experts.width(); }
Activation SwitchGLU::activation() const { return state_->experts.activation(); }
Device SwitchGLU::device() const { return state_->experts.device(); }
std::size_t SwitchGLU::weight_bytes() const { return state_->buffer.bytes; }

std::string to_string(const SwitchGLU& layer) { return layer.state_->experts.describe(); }

}  // namespace switchglu
