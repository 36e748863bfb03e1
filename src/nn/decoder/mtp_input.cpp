#include "nn/decoder/mtp_input.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "nn/chunks.h"
#include "ops/hyper_connection.h"
#include "ops/rearrange.h"
#include "ops/rows.h"

namespace switchglu::nn {

namespace {

/// Each has a norm and a projection.
enum Input : std::uint8_t { kEmbedding, kHidden };

/// A matrix that takes both inputs is cut in two, after dequantizing if the cut would split a
/// group.
PartWeights read_weights(const LayerTensors& tensors, Device device) {
  const std::span<const TensorSpec> specs = tensors.specs();
  const std::span<const TensorSpec> matrices = specs.subspan(2);
  std::optional<StoredProjection> both;
  if (matrices.size() == 1) both = tensors.matrix(matrices.front().name);
  if (both && (both->spec.groups() % 2 != 0 || both->spec.is_permuted())) both = in_float32(*both);
  const auto projection = [&](int input) {
    if (!both) return tensors.linear({matrices[input].name});
    const std::int64_t columns = tensors.model().hidden_size;
    return tensors.fuse(matrices.front().name, {take_columns(*both, input * columns, columns)});
  };
  return {{projection(kEmbedding), projection(kHidden)},
          {tensors.array(specs[kEmbedding].name), tensors.array(specs[kHidden].name)},
          device};
}

}  // namespace

struct MtpInput::Workspace {
  Workspace(const MtpInput& part, const Forward& pass)
      : arena(pass.context.workspace),
        size(std::int64_t{pass.batch.tokens} * part.streams_ * part.columns_),
        embedded(arena.take<float>(size)),
        normed(pass.take(arena, size)) {}

  Arena arena;
  std::int64_t size;
  float* embedded;  ///< and then projected
  void* normed;
};

MtpInput::MtpInput(const LayerTensors& tensors, Device device)
    : streams_(tensors.model().streams),
      columns_(tensors.model().hidden_size),
      epsilon_(tensors.model().norm_epsilon),
      weights_(read_weights(tensors, device)) {}

Gemm MtpInput::gemm(const Forward& pass, int projection, const void* x, float* y) const {
  return {weights_.linear(projection).first(),
          pass.batch.tokens * streams_,
          pass.dtype,
          x,
          y,
          DType::kFloat32};
}

std::size_t MtpInput::workspace_bytes(const Forward& pass) const {
  const auto bytes_of = [&](int projection) {
    return gemm_workspace_bytes(pass.backend, gemm(pass, projection, nullptr, nullptr));
  };
  return Workspace(*this, pass).arena.used() + std::max(bytes_of(kEmbedding), bytes_of(kHidden));
}

void MtpInput::forward(const Forward& pass, Embedding embedding) const {
  Workspace workspace(*this, pass);
  const Forward rest = pass.after(workspace.arena);
  float* residual = std::exchange(embedding.residual, workspace.embedded);

  rest.run(embedding);
  rest.run(AddRmsNorm{.count = pass.batch.tokens * streams_,
                      .columns = columns_,
                      .residual = workspace.embedded,
                      .dtype = pass.dtype,
                      .weights = weights_.array(kEmbedding),
                      .epsilon = epsilon_,
                      .y = workspace.normed});
  run_gemm(pass.backend, gemm(pass, kEmbedding, workspace.normed, workspace.embedded),
           rest.context);

  rest.run(InjectAndNorm{.streams = {pass.batch.tokens, streams_, columns_},
                         .rows = pass.batch.hidden_rows,
                         .residual = pass.hidden,
                         .dtype = pass.dtype,
                         .weights = weights_.array(kHidden),
                         .epsilon = epsilon_,
                         .normed = workspace.normed});
  run_gemm(pass.backend, gemm(pass, kHidden, workspace.normed, residual), rest.context);
  rest.run(Add{workspace.size, {residual}, {workspace.embedded}, {residual}});
}

}  // namespace switchglu::nn
