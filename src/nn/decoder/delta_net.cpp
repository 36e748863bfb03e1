#include <algorithm>
#include <numeric>

#include "nn/decoder/mixers.h"
#include "ops/rearrange.h"

namespace switchglu::nn {

namespace {

enum Array : std::uint8_t { kTaps, kALog, kDtBias, kNorm };

/// Regroups rows that have some parts of `sizes` for each key head in turn, part by part.
StoredProjection by_part(const StoredProjection& matrix, int key_heads,
                         std::initializer_list<int> sizes) {
  const int head_rows = std::accumulate(sizes.begin(), sizes.end(), 0);
  std::vector<std::int32_t> order;
  for (int first = 0; const int size : sizes) {
    for (int i = 0; i < key_heads * size; ++i)
      order.push_back(i / size * head_rows + first + i % size);
    first += size;
  }
  return reorder_rows(matrix, order);
}

/// The input projection has the convolution's channels, z, b and a.
SlotContents read_input(const DeltaNetSpec& spec, const LayerTensors& tensors) {
  if (!spec.is_by_key_head)
    return tensors.linear({"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"});
  const DeltaHeads& heads = spec.heads;
  const int values = heads.group() * heads.value_dim;
  return tensors.fuse("in_proj_qkvz", {by_part(tensors.matrix("in_proj_qkvz"), heads.key_heads,
                                               {heads.key_dim, heads.key_dim, values, values}),
                                       by_part(tensors.matrix("in_proj_ba"), heads.key_heads,
                                               {heads.group(), heads.group()})});
}

PartWeights read_weights(const DeltaNetSpec& spec, const LayerTensors& layer, Device device) {
  const LayerTensors tensors = layer.under("linear_attn");
  return {{read_input(spec, tensors), tensors.linear({"out_proj"})},
          {tensors.array("conv1d.weight"), tensors.array("A_log"), tensors.array("dt_bias"),
           tensors.array("norm.weight")},
          device};
}

}  // namespace

DeltaNet::DeltaNet(const DeltaNetSpec& spec, const LayerTensors& tensors, Device device)
    : spec_(spec),
      epsilon_(tensors.model().norm_epsilon),
      weights_(read_weights(spec, tensors, device)) {}

DeltaNet::State DeltaNet::take_state(const Forward& pass, CacheArena& cache) const {
  const DeltaHeads& heads = spec_.heads;
  const std::int64_t states = std::int64_t{heads.value_heads} * heads.state_size();
  const std::int64_t history = Convolution{.taps = spec_.taps}.history_length();
  return {static_cast<float*>(cache.take(CachePool::kSlots, states, DType::kFloat32)),
          cache.take(CachePool::kSlots, history * heads.channels(), pass.dtype)};
}

std::size_t DeltaNet::workspace_bytes(const Forward& pass) const {
  const GatedDeltaRule rule{spec_.heads, pass.dtype, pass.batch.segments()};
  return Projections(weights_, pass).arena.used() +
         std::max(pass.backend.workspace_bytes(&rule), weights_.workspace_bytes(pass));
}

void DeltaNet::mix(const Forward& pass, const State& state) const {
  const DeltaHeads& heads = spec_.heads;
  Projections workspace(weights_, pass);
  const Forward rest = pass.after(workspace.arena);
  const auto columns = [&](int first) { return workspace.columns(pass, first); };
  const int b = heads.channels() + heads.value_size();

  rest.run(GatedDeltaRule{.heads = heads,
                          .dtype = pass.dtype,
                          .segments = pass.batch.segments(),
                          .convolution = {.x = columns(0),
                                          .channels = heads.channels(),
                                          .taps = spec_.taps,
                                          .weights = weights_.array(kTaps),
                                          .history = state.history},
                          .z = columns(heads.channels()),
                          .b = columns(b),
                          .a = columns(b + heads.value_heads),
                          .a_log = weights_.array(kALog),
                          .dt_bias = weights_.array(kDtBias),
                          .norm = weights_.array(kNorm),
                          .epsilon = epsilon_,
                          .gate_is_sigmoid = spec_.gate_is_sigmoid,
                          .states = state.recurrent,
                          .y = workspace.mixed});
}

}  // namespace switchglu::nn
