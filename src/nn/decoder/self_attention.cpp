#include <algorithm>

#include "nn/decoder/mixers.h"
#include "ops/rearrange.h"

namespace switchglu::nn {

namespace {

enum Array : std::uint8_t { kQNorm, kKNorm, kVNorm, kSinks, kIndexQNorm, kIndexKNorm };

/// Moves the second row of each pair to the second half of its head.
StoredProjection deinterleaved(const StoredProjection& matrix, int head_dim) {
  std::vector<std::int32_t> order(matrix.spec.rows);
  const int half = head_dim / 2;
  for (int row = 0; row < std::ssize(order); ++row)
    order[row] = row - row % head_dim + row % half * 2 + row % head_dim / half;
  return reorder_rows(matrix, order);
}

/// The input projection has q, k, any v, and any indexer's queries and key.
SlotContents read_input(const AttentionSpec& spec, const LayerTensors& tensors) {
  if (!spec.interleaves_rope) {
    return tensors.linear({"q_proj", "k_proj", "v_proj", "indexer.index_qk_proj", "indexer.q_proj",
                           "indexer.k_proj"});
  }
  const int size = spec.heads.head_dim;
  return tensors.fuse("q_proj",
                      {deinterleaved(tensors.matrix("q_proj"), size),
                       deinterleaved(tensors.matrix("k_proj"), size), tensors.matrix("v_proj")});
}

PartWeights read_weights(const AttentionSpec& spec, const LayerTensors& layer, Device device) {
  const LayerTensors tensors = layer.under("self_attn");
  // The result has a weight for each column of all the heads.
  const auto qk_norm = [&](std::string_view name, int heads) {
    const std::vector<float> stored = tensors.array(name);
    std::vector<float> weights;
    for (int i = 0; i < (spec.qk_norm == QkNorm::kEachHead ? heads : 1); ++i)
      weights.insert(weights.end(), stored.begin(), stored.end());
    return weights;
  };
  return {
      {read_input(spec, tensors), tensors.linear({"o_proj"})},
      {qk_norm("q_norm.weight", spec.heads.num_heads),
       qk_norm("k_norm.weight", spec.heads.num_kv_heads),
       std::vector<float>(spec.norms_values ? spec.kv_size() : 0, 1), tensors.array("sinks"),
       tensors.array("indexer.q_layernorm.weight"), tensors.array("indexer.k_layernorm.weight")},
      device};
}

}  // namespace

struct SelfAttention::Workspace : Projections {
  Workspace(const SelfAttention& part, const Forward& pass)
      : Projections(part.weights_, pass), queries(pass.take_rows(arena, part.spec_.query_size())) {
    if (const auto& index = part.spec_.index) {
      index_queries = pass.take_rows(arena, std::int64_t{index->heads} * index->head_dim);
      places = arena.take<int>(std::int64_t{pass.batch.tokens} * (index->budget + 1));
    }
  }

  void* queries;  ///< after RoPE
  void* index_queries = nullptr;
  int* places = nullptr;
};

SelfAttention::SelfAttention(const AttentionSpec& spec, const LayerTensors& tensors, Device device)
    : spec_(spec),
      epsilon_(tensors.model().norm_epsilon),
      weights_(read_weights(spec, tensors, device)) {}

SelfAttention::State SelfAttention::take_state(const Forward& pass, CacheArena& cache) const {
  const CachePool pool = spec_.slides() ? CachePool::kWindowPages : CachePool::kPages;
  const int page_keys = spec_.index ? spec_.index->page_groups() * spec_.index->head_dim : 0;
  return {cache.take(pool, std::int64_t{kPageTokens} * 2 * spec_.kv_size(), pass.dtype),
          cache.take(pool, page_keys, pass.dtype),
          spec_.index && pass.cache.takes_drafts
              ? cache.take(pool, std::int64_t{kPageTokens} * spec_.index->head_dim, pass.dtype)
              : nullptr};
}

SelectKeys SelfAttention::select_keys(const Forward& pass, const Workspace& workspace,
                                      void* keys) const {
  const IndexShape shape = spec_.index.value_or(IndexShape{});
  return {{shape, pass.batch.segments(), pass.batch.page_tables, keys, workspace.index_queries},
          pass.dtype,
          ceil_div(pass.cache.max_length, shape.group_tokens),
          workspace.places};
}

std::size_t SelfAttention::workspace_bytes(const Forward& pass) const {
  const Workspace workspace(*this, pass);
  const Attention attention{.cache = {spec_.heads}};
  std::size_t bytes =
      std::max(pass.backend.workspace_bytes(&attention), weights_.workspace_bytes(pass));
  if (spec_.index) {
    const SelectKeys select = select_keys(pass, workspace, nullptr);
    bytes = std::max(bytes, pass.backend.workspace_bytes(&select));
  }
  return workspace.arena.used() + bytes;
}

void SelfAttention::mix(const Forward& pass, const State& state) const {
  const Batch& batch = pass.batch;
  Workspace workspace(*this, pass);
  const Forward rest = pass.after(workspace.arena);
  const auto columns = [&](int first) { return workspace.columns(pass, first); };
  const int keys = spec_.q_proj_size();
  const int values = spec_.values_are_keys ? keys : keys + spec_.kv_size();
  const Paging& paging = spec_.slides() ? batch.windowed : batch.full;
  const KvCache cache{spec_.heads, pass.dtype, state.pages};

  const RopeAppend append{
      .cache = cache,
      .parts = {{columns(0), weights_.array(kQNorm), spec_.has_output_gate ? 2 : 1},
                {columns(keys), weights_.array(kKNorm)},
                {columns(values), weights_.array(kVNorm)}},
      .norms_each_head = spec_.qk_norm == QkNorm::kEachHead,
      .epsilon = epsilon_,
      .clip = spec_.clip,
      .rotary = pass.ropes[spec_.rope],
      .count = batch.tokens,
      .tokens = paging.positions,
      .queries = workspace.queries};
  KeySelection selection;
  if (spec_.index) {
    const SelectKeys select = select_keys(pass, workspace, state.index_keys);
    rest.run(IndexAppend{select.index, pass.dtype, columns(values + spec_.kv_size()),
                         weights_.array(kIndexQNorm), weights_.array(kIndexKNorm), epsilon_,
                         pass.ropes[spec_.rope], state.partial_means});
    if (!pass.only_appends) rest.run(select);
    selection = select.result();
  }
  if (pass.only_appends) {
    rest.run(Attention{.cache = cache, .append = &append});
    return;
  }
  rest.run(Attention{
      .cache = cache,
      .window = spec_.window,
      .scale = spec_.scale,
      .sinks = weights_.array(kSinks),
      .tile_count = batch.tile_count,
      .decode_tokens = batch.token_tiles,
      .tiles = paging.tiles,
      .pages = batch.page_tables,
      .queries = workspace.queries,
      .y = workspace.mixed,
      .gates = spec_.has_output_gate ? columns(spec_.heads.head_dim) : Strided{},
      .selection = selection,
      .short_tiles = batch.token_tiles > batch.decode_tokens ? ShortTiles{} : batch.short_tiles,
      .append = &append});
}

}  // namespace switchglu::nn
