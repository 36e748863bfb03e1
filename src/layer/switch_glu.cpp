#include "switchglu/switch_glu.h"

#include <utility>

#include "checkpoint/import.h"
#include "layer/execute.h"
#include "layer/packing.h"

namespace switchglu {

struct SwitchGLU::State {
  State(const StoredGlu& stored, const LoadOptions& options)
      : buffer(pack({&stored.gate, &stored.up, &stored.down}, options)),
        weights{buffer.matrices[0], buffer.matrices[1], buffer.matrices[2], stored.activation},
        spec(stored.spec()),
        signature{options.device, spec.experts(), spec.hidden(), spec.hidden()},
        batch_invariant(options.batch_invariant) {}

  PackedBuffer buffer;
  PackedGlu weights;
  GluSpec spec;
  Signature signature;
  bool batch_invariant;
};

SwitchGLU::SwitchGLU(std::shared_ptr<const State> state) : state_(std::move(state)) {}

SwitchGLU SwitchGLU::load(const std::filesystem::path& path, std::string_view prefix,
                          const LoadOptions& options) {
  const Checkpoint checkpoint(path);
  return SwitchGLU(std::make_shared<State>(import_glu(checkpoint, prefix, options), options));
}

SwitchGLU SwitchGLU::from_weights(const Weights& weights, std::string_view prefix,
                                  const LoadOptions& options) {
  return SwitchGLU(std::make_shared<State>(import_glu(weights, prefix, options), options));
}

Plan SwitchGLU::plan(std::int64_t tokens, int top_k, DType dtype, const Options& options) const {
  return switchglu::plan(state_->spec,
                         {tokens, top_k, dtype, device(), state_->batch_invariant, options});
}

void SwitchGLU::forward(const TensorView& x, const TensorView& indices,
                        const std::optional<TensorView>& scores, const MutableTensorView& y,
                        const Context& context, const Options& options) const {
  execute(state_->weights, state_->spec, state_->signature, state_->batch_invariant,
          {x, indices, scores, y}, context, options);
}

std::int64_t SwitchGLU::num_experts() const { return state_->spec.experts(); }
std::int64_t SwitchGLU::hidden_size() const { return state_->spec.hidden(); }
std::int64_t SwitchGLU::intermediate_size() const { return state_->spec.width(); }
Activation SwitchGLU::activation() const { return state_->spec.activation; }
Device SwitchGLU::device() const { return state_->signature.device; }
std::size_t SwitchGLU::weight_bytes() const { return state_->buffer.bytes; }

}  // namespace switchglu
