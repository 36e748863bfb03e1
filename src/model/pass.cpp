#include "model/pass.h"

#include <algorithm>

#include "core/arena.h"
#include "layer/act_order.h"
#include "layer/backends.h"

namespace switchglu::model {
namespace {

std::size_t workspace_bytes(const Network& network, const StepSize& most, const Options& options) {
  const Backend& backend = backend_for(network.device);
  const auto bytes_for = [&](const PackedMatrix& matrix) {
    return linear_workspace_bytes(backend, {matrix, most.tokens, network.dtype});
  };
  std::size_t bytes =
      std::max(backend.workspace_bytes(Attention{.cache = {network.architecture.heads}}),
               bytes_for(network.head.matrices.front()));
  for (const Layer& layer : network.layers) {
    for (const PackedMatrix& matrix : layer.attention.matrices)
      bytes = std::max(bytes, bytes_for(matrix));
    bytes = std::max(bytes, layer.block.plan(most.tokens, network.dtype, options).workspace_bytes);
  }
  return bytes;
}

}  // namespace

Activations::Activations(void* buffer, const Network& network, const StepSize& most,
                         const Options& options) {
  const Architecture& model = network.architecture;
  Arena arena(buffer);
  const auto rows_of = [&](std::int64_t columns) {
    return arena.take<std::byte>(most.tokens * columns * static_cast<int>(size_of(network.dtype)));
  };
  residual = arena.take<float>(std::int64_t{most.tokens} * model.hidden);
  normed = rows_of(model.hidden);
  term = rows_of(model.hidden);
  projected = rows_of(model.query_columns() + 2 * model.key_columns());
  queries = rows_of(model.query_columns());
  logits = arena.take<float>(std::int64_t{most.draws} * model.vocabulary);
  workspace = {arena.take<std::byte>(0), workspace_bytes(network, most, options)};
  bytes = arena.used() + workspace.workspace_bytes;
}

void Pass::run() const {
  const Architecture& model = network.architecture;
  profiler.mark(Stage::kAttention, 0);
  backend_for(network.device)
      .run(Embedding{network.embedding, model.hidden, model.embedding_scale, step.size.tokens,
                     step.ids, arrays.residual, stream.handle()});
  for (int index = 0; index < model.layers(); ++index) {
    attend(index);
    run_block(index);
  }
  if (step.size.draws > 0) {
    compute_logits();
    sample();
  }
  profiler.mark_end();
}

Norm Pass::norm(const float* weights) const {
  const Architecture& model = network.architecture;
  return {.count = step.size.tokens,
          .columns = model.hidden,
          .residual = arrays.residual,
          .dtype = network.dtype,
          .term = arrays.term,
          .term_scale = model.residual_scale,
          .weights = weights,
          .epsilon = model.epsilon,
          .y = arrays.normed,
          .stream = stream.handle()};
}

Linear Pass::linear(const PackedMatrix& weights, const void* x, void* y,
                    const PackedMatrix* next) const {
  return {.weights = weights,
          .tokens = step.size.tokens,
          .dtype = network.dtype,
          .x = x,
          .y = y,
          .batch_invariant = network.batch_invariant,
          .max_isa = options.max_isa,
          .workspace = arrays.workspace.workspace,
          .stream = stream.handle(),
          .next = next};
}

void Pass::attend(int index) const {
  const Backend& backend = backend_for(network.device);
  const Architecture& model = network.architecture;
  const Layer& layer = network.layers[index];
  Norm first = norm(layer.attention_norm);
  if (index == 0) first.term = nullptr;
  backend.run(first);

  Rotation rotation{.cache = {model.heads, network.dtype, cache + index * layer_cache_bytes},
                    .parts = {{.norm = layer.query_norm}, {.norm = layer.key_norm}, {}},
                    .norms_each_head = model.head_norm == HeadNorm::kEachHead,
                    .epsilon = model.epsilon,
                    .clip = model.clip,
                    .turns = turns,
                    .count = step.size.tokens,
                    .tokens = step.tokens,
                    .queries = arrays.queries,
                    .stream = stream.handle()};
  // The parts lie side by side in one result, or one result after another.
  const bool is_stacked = layer.inward().size() == 1;
  auto* next = static_cast<std::byte*>(arrays.projected);
  for (std::size_t i = 0; i < std::size(rotation.parts); ++i) {
    const PackedMatrix& matrix = layer.inward()[is_stacked ? 0 : i];
    if (i < layer.inward().size()) {
      run_linear(backend, linear(matrix, arrays.normed, next, &layer.outward()));
    }
    rotation.parts[i].data = next;
    rotation.parts[i].pitch = static_cast<int>(matrix.spec.rows);
    next += size_of(network.dtype) * (i == 0 ? model.query_columns() : model.key_columns()) *
            (is_stacked ? 1 : step.size.tokens);
  }
  backend.run(rotation);

  backend.run(Attention{.cache = rotation.cache,
                        .window = model.windows[index],
                        .scale = model.attention_scale,
                        .sinks = layer.sinks,
                        .count = step.size.stretches,
                        .singles = step.size.singles,
                        .stretches = step.stretches,
                        .pages = step.lists,
                        .queries = arrays.queries,
                        .y = arrays.projected,
                        .batch_invariant = network.batch_invariant,
                        .max_isa = options.max_isa,
                        .workspace = arrays.workspace.workspace,
                        .stream = stream.handle()});
  // The experts come sooner, but which of them is not known yet.
  const PackedBuffer& following =
      index + 1 < model.layers() ? network.layers[index + 1].attention : network.head;
  run_linear(backend,
             linear(layer.outward(), arrays.projected, arrays.term, &following.matrices.front()));
}

void Pass::run_block(int index) const {
  const Layer& layer = network.layers[index];
  profiler.mark(Stage::kRouter, index);
  backend_for(network.device).run(norm(layer.block_norm));
  Context context = arrays.workspace;
  context.stream = stream.handle();
  // A step is within one of a block's chunks.
  const Block::Run block(layer.block, step.size.tokens, network.dtype, context, options);
  const TensorView x{arrays.normed,
                     network.dtype,
                     {step.size.tokens, network.architecture.hidden},
                     network.device};
  profiler.keep_routes(index, block.route(x), step.size.tokens);
  profiler.mark(Stage::kExperts, index);
  block.apply(x, arrays.term);
  profiler.mark(Stage::kAttention, index + 1);
}

void Pass::compute_logits() const {
  const Backend& backend = backend_for(network.device);
  Norm last = norm(network.head.floats);
  last.count = step.size.draws;
  last.rows = step.drawing_rows;
  backend.run(last);
  Linear head = linear(network.head.matrices.front(), arrays.normed, arrays.logits);
  head.tokens = step.size.draws;
  head.y_type = DType::kFloat32;
  run_linear(backend, head);
}

void Pass::sample() const {
  const Backend& backend = backend_for(network.device);
  const int vocabulary = network.architecture.vocabulary;
  if (step.size.penalized > 0) {
    backend.run(Penalties{step.size.draws, vocabulary, arrays.logits, step.penalties, step.lists,
                          stream.handle()});
  }
  backend.run(
      Drawing{step.size.draws, vocabulary, arrays.logits, step.draws, drawn, stream.handle()});
}

}  // namespace switchglu::model
