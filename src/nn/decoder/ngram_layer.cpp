#include "nn/decoder/ngram_layer.h"

#include "nn/decoder/connections.h"

namespace switchglu::nn {

namespace {

enum Array : std::uint8_t { kQueryNorm, kKeyNorm, kTermNorm, kTaps };

/// Its one projection has each stream's key, and then the value.
PartWeights read_weights(const LayerTensors& tensors, Device device) {
  return {{tensors.linear({"key_proj", "value_proj"})},
          {tensors.array("norm_query.weight"), tensors.array("norm_key.weight"),
           tensors.array("norm_conv.weight"), tensors.array("conv1d.weight")},
          device};
}

}  // namespace

struct NgramLayer::Workspace {
  Workspace(const NgramLayer& part, const Forward& pass)
      : arena(pass.context.workspace),
        queries(pass.take_rows(arena, std::int64_t{part.streams_} * part.columns_)),
        projected(pass.take_rows(arena, part.weights_.linear(0).outputs())),
        terms(pass.take_rows(arena, std::int64_t{part.streams_} * part.columns_)) {}

  Arena arena;
  void* queries;
  void* projected;
  void* terms;
};

NgramLayer::NgramLayer(const NgramSpec& spec, const LayerTensors& tensors, Device device)
    : spec_(spec),
      streams_(tensors.model().streams),
      columns_(tensors.model().hidden_size),
      epsilon_(tensors.model().norm_epsilon),
      table_(tensors.ngram_table(spec)),
      weights_(read_weights(tensors.under("ple"), device)) {}

void* NgramLayer::take_state(const Forward& pass, CacheArena& cache) const {
  const Convolution convolution{.taps = spec_.taps, .dilation = spec_.longest};
  return cache.take(CachePool::kSlots,
                    std::int64_t{convolution.history_length()} * streams_ * columns_, pass.dtype);
}

std::size_t NgramLayer::workspace_bytes(const Forward& pass) const {
  return Workspace(*this, pass).arena.used() + weights_.workspace_bytes(pass);
}

void NgramLayer::forward(const Forward& pass, void* history, const Residual& residual,
                         const void* embeddings) const {
  Workspace workspace(*this, pass);
  const Forward rest = pass.after(workspace.arena);
  const Streams streams{pass.batch.tokens, streams_, columns_};
  const int channels = streams_ * columns_;
  const Linear linear = weights_.linear(0);
  const Convolution convolution{.x = {workspace.terms, channels},
                                .channels = channels,
                                .taps = spec_.taps,
                                .dilation = spec_.longest,
                                .weights = weights_.array(kTaps),
                                .history = history};

  rest.run(inject_and_norm(pass, streams, residual, weights_.array(kQueryNorm), epsilon_,
                           workspace.queries));
  linear.forward(rest, embeddings, workspace.projected, nullptr);
  rest.run(GateNgrams{.streams = streams,
                      .residual = residual.values,
                      .dtype = pass.dtype,
                      .queries = workspace.queries,
                      .keys = linear.columns(pass, workspace.projected, 0),
                      .values = linear.columns(pass, workspace.projected, channels),
                      .key_weights = weights_.array(kKeyNorm),
                      .term_weights = weights_.array(kTermNorm),
                      .epsilon = epsilon_,
                      .normed_terms = workspace.terms});
  rest.run(AddConvolved{residual.values, pass.dtype, convolution, pass.batch.segments()});
  rest.run(SaveHistory{convolution, pass.batch.segments(), pass.dtype});
}

}  // namespace switchglu::nn
