#include "nn/decoder/connections.h"

#include <cmath>

#include "ops/norm.h"

namespace switchglu::nn {

namespace {

bool is_last(const Loader& loader, int number) {
  return number == 2 * std::ssize(loader.spec().layers);
}

std::vector<float> scaled(std::vector<float> values, float factor) {
  for (float& value : values) value *= factor;
  return values;
}

/// Returns the weights of the norm that leads to a mixer or to the head.
std::vector<float> input_norm(const Loader& loader, int number) {
  const LayerTensors tensors = loader.layer(number / 2);
  return is_last(loader, number) ? scaled(tensors.array("norm.weight"), loader.spec().logit_scale)
                                 : tensors.array("input_layernorm.weight");
}

namespace sandwich {

enum Array : std::uint8_t { kFirstTerm, kSecondTerm, kSum, kInput, kExpertsInput, kRouterInput };

std::vector<std::vector<float>> read_arrays(const Loader& loader, int number) {
  std::vector<std::vector<float>> arrays(kRouterInput + 1);
  if (number % 2 == 1) {
    const LayerTensors layer = loader.layer(number / 2);
    arrays[kFirstTerm] = layer.array("post_attention_layernorm.weight");
    arrays[kInput] = layer.array("pre_feedforward_layernorm.weight");
    arrays[kExpertsInput] = layer.array("pre_feedforward_layernorm_2.weight");
    arrays[kRouterInput] = scaled(layer.array("router.scale"),
                                  1 / std::sqrt(static_cast<float>(loader.spec().hidden_size)));
    return arrays;
  }
  arrays[kInput] = input_norm(loader, number);
  if (number == 0) return arrays;
  const LayerTensors before = loader.layer(number / 2 - 1);
  arrays[kFirstTerm] = before.array("post_feedforward_layernorm_1.weight");
  arrays[kSecondTerm] = before.array("post_feedforward_layernorm_2.weight");
  // Without experts, the MLP's result is the only term.
  arrays[arrays[kFirstTerm].empty() ? kFirstTerm : kSum] =
      before.array("post_feedforward_layernorm.weight");
  return arrays;
}

}  // namespace sandwich

namespace hyper {

/// The first has the low-rank values, and then any injections' logits.
enum Projection : std::uint8_t { kDown, kUp };

PartWeights read_weights(const Loader& loader, int number, Device device) {
  const char* usual = number % 2 == 0 ? "attn_hyper_connection" : "mlp_hyper_connection";
  const LayerTensors tensors =
      loader.layer(number / 2).under(is_last(loader, number) ? "hyper_connection_mixer" : usual);
  return {{tensors.linear({"input_mix_weight_down", "block_inject_weight"}),
           tensors.linear({"input_mix_weight_up"})},
          {tensors.array("hc_norm.weight")},
          device};
}

}  // namespace hyper

}  // namespace

PreNorm::PreNorm(const Loader& loader, int number, Device device)
    : columns_(loader.spec().hidden_size),
      epsilon_(loader.spec().norm_epsilon),
      result_scale_(loader.spec().residual_scale),
      weights_(
          {},
          {number % 2 == 0 ? input_norm(loader, number)
                           : loader.layer(number / 2).array("post_attention_layernorm.weight")},
          device) {}

void PreNorm::forward(const Forward& pass, const Residual& residual, const int* rows) const {
  pass.run(AddRmsNorm{.count = pass.batch.tokens,
                      .rows = rows,
                      .columns = columns_,
                      .residual = residual.values,
                      .dtype = pass.dtype,
                      .x = residual.has_result ? residual.y : nullptr,
                      .x_scale = result_scale_,
                      .weights = weights_.array(0),
                      .epsilon = epsilon_,
                      .y = residual.x});
}

DeferredNorm PreNorm::deferred(const Residual& residual) const {
  if (columns_ % DeferredNorm::kRunColumns != 0) return {};
  return {residual.values, columns_,   result_scale_,   weights_.array(0),
          epsilon_,        residual.x, residual.squares};
}

Sandwich::Sandwich(const Loader& loader, int number, Device device)
    : columns_(loader.spec().hidden_size),
      epsilon_(loader.spec().norm_epsilon),
      layer_scalar_(number > 0 && number % 2 == 0
                        ? loader.layer(number / 2 - 1).array("layer_scalar").front()
                        : 1),
      weights_({}, sandwich::read_arrays(loader, number), device) {}

void Sandwich::forward(const Forward& pass, const Residual& residual, const int* rows) const {
  using enum sandwich::Array;
  const auto normed = [&](void* x, int array) {
    return SandwichNorm::Normed{x, weights_.array(array)};
  };
  pass.run(SandwichNorm{
      .count = pass.batch.tokens,
      .rows = rows,
      .columns = columns_,
      .residual = residual.values,
      .dtype = pass.dtype,
      .terms = {normed(residual.y, kFirstTerm), normed(residual.experts_y, kSecondTerm)},
      .sum_weights = weights_.array(kSum),
      .scale = layer_scalar_,
      .inputs = {normed(residual.x, kInput), normed(residual.experts_x, kExpertsInput),
                 normed(residual.router_x, kRouterInput)},
      .epsilon = epsilon_});
}

InjectAndNorm inject_and_norm(const Forward& pass, const Streams& streams, const Residual& residual,
                              const float* weights, float epsilon, void* normed) {
  return {.streams = streams,
          .residual = residual.values,
          .dtype = pass.dtype,
          .added = residual.has_result ? residual.y : nullptr,
          .injections = residual.injections,
          .weights = weights,
          .epsilon = epsilon,
          .normed = normed};
}

struct HyperConnection::Workspace {
  Workspace(const HyperConnection& part, const Forward& pass)
      : arena(pass.context.workspace),
        normed(pass.take_rows(arena, std::int64_t{part.streams_} * part.columns_)),
        low(pass.take_rows(arena, part.weights_.linear(hyper::kDown).outputs())),
        activated(pass.take_rows(arena, part.rank_)),
        gates(pass.take_rows(arena, std::int64_t{part.streams_} * part.columns_)) {}

  Arena arena;
  void* normed;
  void* low;
  void* activated;
  void* gates;
};

HyperConnection::HyperConnection(const Loader& loader, int number, Device device)
    : streams_(loader.spec().streams),
      columns_(loader.spec().hidden_size),
      rank_(loader.spec().low_rank),
      epsilon_(loader.spec().norm_epsilon),
      weights_(hyper::read_weights(loader, number, device)) {}

std::size_t HyperConnection::workspace_bytes(const Forward& pass) const {
  return Workspace(*this, pass).arena.used() + weights_.workspace_bytes(pass);
}

void HyperConnection::forward(const Forward& pass, const Residual& residual,
                              const int* rows) const {
  Workspace workspace(*this, pass);
  const Forward rest = pass.after(workspace.arena);
  const Streams streams{pass.batch.tokens, streams_, columns_};
  const Linear down = weights_.linear(hyper::kDown);
  const Linear up = weights_.linear(hyper::kUp);

  InjectAndNorm norm =
      inject_and_norm(pass, streams, residual, weights_.array(0), epsilon_, workspace.normed);
  norm.rows = rows;
  rest.run(norm);
  down.forward(rest, workspace.normed, workspace.low, &up.first());
  rest.run(ActivateLowRank{streams, rank_, pass.dtype, down.columns(pass, workspace.low, 0),
                           down.columns(pass, workspace.low, rank_), workspace.activated,
                           residual.injections});
  up.forward(rest, workspace.activated, workspace.gates, nullptr);
  rest.run(MixStreams{streams, pass.dtype, workspace.normed, workspace.gates, residual.x});
}

DeferredNorm HyperConnection::join(ChainStreams::LowRank& low_rank,
                                   const Residual& residual) const {
  const Linear down = weights_.linear(hyper::kDown);
  if (streams_ != ChainStreams::kCount || down.gemm_count() > 1) return {};
  low_rank = {down.first(), weights_.linear(hyper::kUp).first()};
  return {.residual = residual.values,
          .columns = columns_,
          .weights = weights_.array(0),
          .epsilon = epsilon_};
}

Connection make_connection(const Loader& loader, int number, Device device) {
  switch (loader.spec().residual) {
    case ModelSpec::Residual::kSandwich: return Sandwich(loader, number, device);
    case ModelSpec::Residual::kHyperConnections: return HyperConnection(loader, number, device);
    default: return PreNorm(loader, number, device);
  }
}

}  // namespace switchglu::nn
