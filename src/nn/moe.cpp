#include "nn/moe.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/arena.h"
#include "ops/gemv_chain.h"
#include "ops/rearrange.h"
#include "ops/rows.h"

namespace switchglu::nn {

namespace {

/// Returns how many slices the shared expert is fused as, or 0 if it has to be separate.
int slices_of(const StoredBlock& block, const StoredGlu& shared) {
  if (block.experts.banks.size() > 1) return 0;
  const auto is_plain = [](const MatrixSpec& spec) {
    return !spec.has_bias && !spec.is_permuted();
  };
  const auto joins = [&](const MatrixSpec& a, const MatrixSpec& b) {
    return a.format == b.format && is_plain(a) && is_plain(b);
  };
  const GluSpec routed = block.experts.spec(0);
  const GluSpec wide = shared.spec(0);
  const std::int64_t slices = wide.intermediate_size() / routed.intermediate_size();
  const bool fuses =
      joins(wide.gate, routed.gate) && joins(wide.up, routed.up) && joins(wide.down, routed.down) &&
      slices * routed.intermediate_size() == wide.intermediate_size() &&
      block.rule.top_k + slices <= kMaxTopK && routed.experts() + slices <= kMaxExperts;
  return fuses ? static_cast<int>(slices) : 0;
}

/// A slice is some rows of gate and up, and the same columns of down.
StoredGlu with_slices(const StoredGlu& experts, const StoredGlu& shared, int count) {
  const StoredBank& wide = shared.banks.front();
  const std::int64_t intermediate_size = experts.intermediate_size();
  StoredBank all = experts.banks.front();
  for (std::int64_t first = 0; first < count * intermediate_size; first += intermediate_size) {
    all.gate = append_experts(all.gate, take_rows(wide.gate, first, intermediate_size));
    all.up = append_experts(all.up, take_rows(wide.up, first, intermediate_size));
    all.down = append_experts(all.down, take_columns(wide.down, first, intermediate_size));
  }
  return StoredGlu::of(all.gate, all.up, all.down, experts.activation);
}

}  // namespace

std::size_t Router::workspace_bytes(const Backend& backend, int tokens, DType dtype) const {
  return round_up(sizeof(float) * tokens * weights.spec.rows, kAlignment) +
         gemm_workspace_bytes(backend, {weights, tokens, dtype});
}

void Router::forward(const Backend& backend, const void* x, int tokens, DType dtype,
                     const TopKOutput& routed, const TopKOutput& shared_output,
                     const OpContext& context, const DeferredNorm& norm) const {
  Arena arena(context.workspace);
  auto* logits = arena.take<float>(tokens * weights.spec.rows);
  // A token's experts must never depend on the other tokens.
  run_gemm(backend, {weights, tokens, dtype, x, logits, DType::kFloat32, nullptr, {norm}},
           {context.stream, arena.take<std::byte>(0), context.options, true});
  TopK select = top_k();
  select.tokens = tokens;
  select.logits = logits;
  select.routed = routed;
  select.shared_output = shared_output;
  if (shared_output.ids == nullptr) select.shared = {};
  backend.run(select, context);
}

/// A block's weights as they are packed.
struct Moe::Arranged {
  Arranged(const StoredBlock& stored, bool offloads_experts)
      : block(stored), experts(stored.experts), offloads(offloads_experts) {
    std::vector<StoredProjection> rows{block.router};
    if (block.shared_gate) rows.push_back(*block.shared_gate);
    if (!can_stack(rows) || block.router.spec.is_permuted()) {
      for (StoredProjection& matrix : rows) matrix = in_float32(matrix);
    }
    contents = {{stack(rows)}};
    const int slices = block.shared && !offloads ? slices_of(block, *block.shared) : 0;
    if (block.shared && slices > 0) {
      shared = {static_cast<int>(block.experts.experts()), slices, block.shared_gate.has_value()};
      experts = with_slices(block.experts, *block.shared, slices);
    }
    if (!offloads) std::ranges::move(Experts::contents_of(experts), std::back_inserter(contents));
    if (block.shared && slices == 0) {
      shared = {0, 1, block.shared_gate.has_value()};
      separate = block.shared->activation;
      contents.push_back(Experts::contents_of(*block.shared).front());
    }
  }

  const StoredBlock& block;
  StoredGlu experts;
  bool offloads;
  SharedExperts shared;
  std::optional<Activation> separate;  ///< that of a separate shared expert
  std::vector<SlotContents> contents;
};

/// The router and the experts take turns with the `rest`.
struct Moe::Workspace {
  Workspace(const Moe& moe, std::int64_t tokens, const OpContext& context)
      : arena(context.workspace) {
    const auto take = [&](int count) {
      return TopKOutput{arena.take<std::int32_t>(tokens * count), arena.take<float>(tokens * count),
                        count};
    };
    routed = take(moe.top_k());
    separate = take(moe.separate_shared_ ? 1 : 0);
    separate_y = arena.take<float>(tokens * separate.stride * moe.experts_.hidden_size());
    rest = context.with_workspace(arena.take<std::byte>(0));
  }

  Arena arena;
  TopKOutput routed, separate;
  void* separate_y;
  OpContext rest;
};

Moe::Moe(const StoredBlock& stored, const LoadOptions& options, bool offloads)
    : Moe(Arranged(stored, offloads), options) {}

Moe::Moe(const Arranged& weights, const LoadOptions& options)
    : buffer_(pack(weights.contents, options,
                   weights.block.expert_scales.empty() ? weights.block.selection_bias
                                                       : weights.block.expert_scales,
                   Experts::slot_maps_of(weights.experts))),
      router_{buffer_.matrices.front(), buffer_.floats, weights.block.rule, weights.shared},
      host_experts_(weights.offloads
                        ? std::make_shared<HostExperts>(weights.experts, options.device)
                        : nullptr),
      experts_(host_experts_
                   ? host_experts_->on_device()
                   : Experts(std::span(buffer_.matrices)
                                 .subspan(1, GluMatrices::count(weights.experts.activation) *
                                                 weights.experts.banks.size()),
                             buffer_.integers, weights.experts.activation, options.device)) {
  if (!weights.block.expert_scales.empty())
    std::swap(router_.selection_bias, router_.expert_scales);
  if (weights.separate)
    separate_shared_.emplace(
        std::span(buffer_.matrices).last(GluMatrices::count(*weights.separate)), nullptr,
        *weights.separate, options.device);
}

Moe::Moe(const Moe& other, const void* weights)
    : buffer_(other.buffer_.relocated(weights)),
      router_{buffer_.matrices.front(), buffer_.floats, other.router_.rule, other.router_.shared},
      experts_(std::span(buffer_.matrices).subspan(1, other.experts_.matrix_count()),
               buffer_.integers, other.experts_.activation(), other.experts_.device()) {
  if (const auto& shared = other.separate_shared_)
    separate_shared_.emplace(std::span(buffer_.matrices).last(shared->matrix_count()), nullptr,
                             shared->activation(), shared->device());
}

Moe::Plan Moe::plan(std::int64_t tokens, DType dtype, const OpContext& context) const {
  constexpr std::int64_t kMaxFloats = 64
                                      << 20;  // of logits, and of a separate shared expert's result
  const std::int64_t columns =
      router_.weights.spec.rows + (separate_shared_ ? experts_.hidden_size() : 0);
  const CallShape shape{std::min({tokens, kMaxFloats / columns, std::int64_t{kMaxChunkPairs}}),
                        top_k(), dtype};
  const CallPlan routed = host_experts_ ? ExpertCache::plan(*host_experts_, shape, context)
                                        : experts_.plan(shape, context);
  const CallPlan separate =
      separate_shared_ ? separate_shared_->plan({shape.tokens, 1, dtype}, context) : CallPlan{};
  const std::size_t router_bytes = router_.workspace_bytes(backend_for(experts_.device()),
                                                           static_cast<int>(shape.tokens), dtype);
  return {shape, routed, separate,
          Workspace(*this, shape.tokens, {}).arena.used() +
              std::max({router_bytes, routed.workspace_bytes, separate.workspace_bytes})};
}

Plan Moe::explain(const Plan& plan, std::int64_t tokens, const Options& options) const {
  switchglu::Plan words = experts_.explain(plan.experts, tokens, options);
  words.workspace_bytes = plan.workspace_bytes;
  if (host_experts_) {
    words.reason += "; the routed experts are in host memory";
  } else if (router_.shared.count > 0) {
    words.reason += separate_shared_
                        ? "; the shared expert is unlike the others, and runs after them"
                        : "; the shared expert runs among the others";
  }
  return words;
}

bool Moe::join(GemvChain& chain, const Plan& plan, const OpContext& context,
               const ExpertCache* cache) const {
  chain.router = router_.weights;
  chain.top_k = router_.top_k();
  chain.experts = experts_.bank(0);
  if (plan.experts.path != Path::kFused || experts_.bank_count() > 1 || separate_shared_)
    return false;
  return !host_experts_ || (cache != nullptr && cache->join(chain, *host_experts_, context));
}

void Moe::route(const void* x, int tokens, const TopKOutput& output, const Plan& plan,
                const OpContext& context) const {
  router_.forward(backend_for(experts_.device()), x, tokens, plan.shape.dtype, output, {}, context);
}

TopKOutput Moe::route(const void* x, int tokens, const Plan& plan, const OpContext& context,
                      const DeferredNorm& norm) const {
  const Workspace workspace(*this, tokens, context);
  const auto [ids, scores, stride] = workspace.routed;
  // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): only a plan has no workspace
  const TopKOutput fused{ids + router_.rule.top_k, scores + router_.rule.top_k, stride};
  router_.forward(backend_for(experts_.device()), x, tokens, plan.shape.dtype, workspace.routed,
                  separate_shared_ ? workspace.separate : fused, workspace.rest, norm);
  return workspace.routed;
}

void Moe::apply(const void* x, int tokens, void* y, const Plan& plan, const OpContext& context,
                const DeferredNorms& norms, ExpertCache* cache) const {
  const DType dtype = plan.shape.dtype;
  const Workspace workspace(*this, tokens, context);
  const auto call = [&](const TopKOutput& routes, void* to) {
    return ExpertCall{
        .dtype = dtype,
        .routing = {.ids = {routes.ids}, .scores = routes.scores, .top_k = routes.stride},
        .x = x,
        .y = to,
        .norms = norms};
  };
  bool awaits_host = false;
  if (host_experts_) {
    awaits_host = cache->forward(*host_experts_, call(workspace.routed, y), tokens, plan.experts,
                                 workspace.rest);
  } else {
    experts_.forward(call(workspace.routed, y), tokens, plan.experts, workspace.rest);
  }
  if (separate_shared_) {
    separate_shared_->forward(call(workspace.separate, workspace.separate_y), tokens,
                              plan.separate_shared, workspace.rest);
    backend_for(experts_.device())
        .run(Add{tokens * experts_.hidden_size(),
                 {y, dtype},
                 {workspace.separate_y, dtype},
                 {y, dtype}},
             context);
  }
  if (awaits_host) cache->add_host_results(call(workspace.routed, y), tokens, context);
}

/// A router that `Arranged` has dequantized stays so.
StoredBlock Moe::unpack() const {
  const Device device = experts_.device();
  const StoredProjection router = nn::unpack(router_.weights, device);
  const StoredGlu experts = experts_.unpack();
  const SharedExperts& shared = router_.shared;
  const std::int64_t routed = router_.experts();
  StoredBlock block{
      .rule = router_.rule,
      .experts = experts,
      .router = take_rows(router, 0, routed),
      .selection_bias =
          download<float>(device, buffer_.floats, buffer_.floats != nullptr ? routed : 0),
      .shared = separate_shared_ ? std::optional(separate_shared_->unpack()) : std::nullopt,
      .shared_gate = {}};
  if (shared.is_gated) block.shared_gate = take_rows(router, routed, 1);
  if (shared.count == 0 || separate_shared_) return block;

  const StoredBank& all = experts.banks.front();
  const auto slices = [&](const StoredProjection& projection) {
    std::vector<StoredProjection> each(shared.count);
    for (int i = 0; i < shared.count; ++i) each[i] = take_experts(projection, routed + i, 1);
    return each;
  };
  block.shared = StoredGlu::of(stack(slices(all.gate)), stack(slices(all.up)),
                               join_columns(slices(all.down)), experts.activation);
  block.experts = StoredGlu::of(take_experts(all.gate, 0, routed), take_experts(all.up, 0, routed),
                                take_experts(all.down, 0, routed), experts.activation);
  return block;
}

std::size_t Moe::token_bytes() const {
  return router_.weights.spec.expert_bytes() + top_k() * experts_.expert_bytes() +
         (separate_shared_ ? separate_shared_->expert_bytes() : 0);
}

void Moe::append_to(Descriptor& descriptor) const {
  const auto& [top_k, scoring, normalize, groups, top_groups, scale] = router_.rule;
  descriptor.insert(descriptor.end(),
                    {top_k, static_cast<int>(scoring), normalize ? 1 : 0, groups, top_groups,
                     bits_of(scale), router_.selection_bias != nullptr ? 1 : 0,
                     router_.shared.count, router_.shared.is_gated ? 1 : 0});
  nn::append_to(descriptor, router_.weights.spec);
  experts_.append_to(descriptor);
  if (separate_shared_) separate_shared_->append_to(descriptor);
}

std::string Moe::describe() const {
  const auto& [weights, bias, rule, shared, expert_scales] = router_;
  return fmt::format(
      "top {} of {} by {}{}{}, from {} of {} groups, times {}; {} shared{}; router {}; {}{}",
      rule.top_k, router_.experts(), to_string(rule.scoring), bias != nullptr ? " with a bias" : "",
      rule.normalize ? ", normalized" : "", rule.top_groups, rule.groups, rule.scale, shared.count,
      shared.is_gated ? ", gated" : "", nn::describe(weights.spec), experts_.describe(),
      separate_shared_ ? "; shared " + separate_shared_->describe() : "");
}

}  // namespace switchglu::nn
