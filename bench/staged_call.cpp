#include "bench/staged_call.h"

namespace switchglu::bench {

StagedCall::StagedCall(const SwitchGLU& layer, const Batch& batch, const Options& call_options,
                       const Staging& staging)
    : options(call_options),
      plan(layer.plan(batch.tokens, static_cast<int>(batch.top_k), batch.dtype, options)),
      x(layer.device(), batch.dtype, {batch.tokens, layer.hidden_size()}, staging.skew),
      ids(layer.device(), staging.id_type, {batch.tokens, batch.top_k}),
      y(layer.device(), batch.dtype,
        batch.scores.empty() ? Shape{batch.tokens, batch.top_k, layer.hidden_size()}
                             : Shape{batch.tokens, layer.hidden_size()},
        staging.skew),
      workspace(layer.device(), DType::kUInt8, {static_cast<std::int64_t>(plan.workspace_bytes)}) {
  x.write(batch.x);
  ids.write(batch.ids);
  if (!batch.scores.empty()) {
    scores.emplace(layer.device(), staging.score_type, ids.view().shape).write(batch.scores);
  }
}

void StagedCall::run(const SwitchGLU& layer, const Array& other_ids, void* stream) const {
  layer.forward(x.view(), other_ids.view(), scores ? std::optional(scores->view()) : std::nullopt,
                y.mutable_view(), {workspace.mutable_view().data, plan.workspace_bytes, stream},
                options);
}

}  // namespace switchglu::bench
