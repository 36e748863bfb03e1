#include "switchglu/switch_linear.h"

#include <utility>

#include "checkpoint/import.h"
#include "layer/execute.h"
#include "layer/packing.h"

namespace switchglu {

struct SwitchLinear::State {
  State(const StoredProjection& stored, const LoadOptions& options)
      : buffer(pack({&stored, 1}, options)),
        signature{.device = options.device,
                  .experts = stored.spec.experts,
                  .in_features = stored.spec.columns,
                  .out_features = stored.spec.rows,
                  .takes_x_per_pair = true},
        batch_invariant(options.batch_invariant) {}

  [[nodiscard]] const PackedMatrix& weights() const { return buffer.matrices.front(); }

  PackedBuffer buffer;
  Signature signature;
  bool batch_invariant;
};

SwitchLinear::SwitchLinear(std::shared_ptr<const State> state) : state_(std::move(state)) {}

SwitchLinear SwitchLinear::from_weights(const Weights& weights, std::string_view name,
                                        const LoadOptions& options) {
  return SwitchLinear(std::make_shared<State>(import_projection(weights, name, options), options));
}

Plan SwitchLinear::plan(std::int64_t tokens, int top_k, DType dtype, const Options& options) const {
  return switchglu::plan(state_->weights().spec,
                         {tokens, top_k, dtype, device(), state_->batch_invariant, options});
}

void SwitchLinear::forward(const TensorView& x, const TensorView& indices,
                           const MutableTensorView& y, const Context& context,
                           const Options& options) const {
  execute(state_->weights(), state_->weights().spec, state_->signature, state_->batch_invariant,
          {x, indices, std::nullopt, y}, context, options);
}

std::int64_t SwitchLinear::num_experts() const { return state_->signature.experts; }
std::int64_t SwitchLinear::in_features() const { return state_->signature.in_features; }
std::int64_t SwitchLinear::out_features() const { return state_->signature.out_features; }
Device SwitchLinear::device() const { return state_->signature.device; }

}  // namespace switchglu
