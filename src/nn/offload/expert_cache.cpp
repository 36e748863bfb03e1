#include "nn/offload/expert_cache.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/arena.h"
#include "core/system.h"

namespace switchglu::nn {

namespace {

/// The hit rate is judged over this many pairs of each layer, which are eight tokens at top-8.
constexpr std::uint64_t kWindowPairsPerLayer = 64;

HostRequest request_for(const HostExperts& experts, int tokens, int top_k, DType dtype,
                        OpContext settings) {
  settings.stream = nullptr;
  return {&experts, tokens, top_k, dtype, settings};
}

TransferList take_list(Arena& arena, std::int64_t experts) {
  return {arena.take<int>(1), arena.take<Transfer>(experts)};
}

ExpertCacheState take_state(Arena& arena, int experts, int slots) {
  // A layer without slots fetches into the workspace, which has room for all of its experts.
  return {.slots = slots > 0 ? slots : experts,
          .slot_of_expert = arena.take<std::int32_t>(experts),
          .expert_in_slot = arena.take<std::int32_t>(experts),
          .heat = arena.take<std::int32_t>(experts),
          .forgets = slots == 0};
}

/// Returns a call's routing to the experts of one bank.
Routing routing_to(const Experts& experts, int index, Routing routing) {
  const ExpertBank bank = experts.bank(index);
  routing.experts = static_cast<int>(bank.gate.spec.experts);
  if (bank.slot_of_expert != nullptr)
    routing.slot_map = {{bank.slot_of_expert}, static_cast<int>(experts.count())};
  return routing;
}

}  // namespace

struct ExpertCache::Workspace {
  Workspace(const HostExperts& experts, const OpContext& context)
      : arena(context.workspace),
        layer(arena.take<std::byte>(static_cast<std::int64_t>(experts.device_bytes()))),
        list(take_list(arena, experts.on_host().count())),
        pair_slots(arena.take<std::int32_t>(std::int64_t{kMaxHandoffTokens} * kMaxTopK)),
        rest(context.with_workspace(arena.take<std::byte>(0))) {}

  Arena arena;
  std::byte* layer;  ///< a copy for `HostExperts::on_device`, of which a call fills what it uses
  TransferList list;
  std::int32_t* pair_slots;
  OpContext rest;
};

CallPlan ExpertCache::plan(const HostExperts& experts, const CallShape& shape,
                           const OpContext& context) {
  CallPlan plan = experts.on_device().plan(shape, context);
  plan.workspace_bytes =
      Workspace(experts, {}).arena.used() +
      std::max(plan.workspace_bytes, experts.cached_bank().plan(shape, context).workspace_bytes);
  return plan;
}

std::vector<LayerSize> ExpertCache::sizes_of(Layers layers) {
  std::vector<LayerSize> sizes(layers.size());
  std::ranges::transform(layers, sizes.begin(), [](const HostExperts* layer) {
    const PackedMatrix gate = layer->cached_bank().bank(0).gate;
    return LayerSize{static_cast<int>(gate.spec.experts), gate.slot_bytes};
  });
  return sizes;
}

std::size_t ExpertCache::fixed_bytes(Layers layers, bool prefetches) {
  Arena arena;
  for (const LayerSize& size : sizes_of(layers)) take_state(arena, size.experts, 0);
  return arena.used() + (prefetches ? Prefetcher::bytes_for(layers) : 0);
}

ExpertCache::ExpertCache(Layers layers, std::span<const int> slots, bool prefetches,
                         const Options& options)
    : device_(layers.front()->on_device().device()),
      backend_(backend_for(device_)),
      costs_(estimate_miss_costs(backend_.link_bandwidth(), thread_count())),
      counts_(upload<CacheCounts>(device_, std::array{CacheCounts{}})),
      watch_(kWindowPairsPerLayer * layers.size()),
      channel_(device_, layers.front()->on_host().hidden_size()) {
  if (options.fetch_cost) costs_.fetch = static_cast<float>(*options.fetch_cost) / 100;
  const std::vector<LayerSize> sizes = sizes_of(layers);
  // The slots come first, so that they keep the alignment of the memory.
  const auto lay_out = [&](void* memory) {
    Arena arena(memory);
    layers_.clear();
    for (std::size_t i = 0; i < layers.size(); ++i)
      layers_.push_back(
          {.experts = layers[i], .slots = arena.take<std::byte>(slots[i] * sizes[i].slot_bytes)});
    for (std::size_t i = 0; i < layers.size(); ++i) {
      layers_[i].state = take_state(arena, sizes[i].experts, slots[i]);
      layers_[i].state.counts = counts_.get();
    }
    return arena.used();
  };
  bytes_ = lay_out(nullptr);
  memory_ = backend_.allocate(bytes_);
  lay_out(memory_.get());
  for (const Layer& layer : layers_) fill(layer);
  if (!prefetches) return;
  prefetcher_.emplace(layers, device_);
  bytes_ += Prefetcher::bytes_for(layers);
}

void ExpertCache::fill(const Layer& layer) const {
  const ExpertCacheState& state = layer.state;
  const int count = state.forgets ? 0 : state.slots;
  std::vector<std::int32_t> values(layer.experts->cached_bank().count());
  const auto write = [&](std::int32_t* to) {
    backend_.upload(to, values.data(), std::span(values).size_bytes());
  };
  write(state.heat);
  std::ranges::fill(values, kNoId);
  std::iota(values.begin(), values.begin() + count, 0);
  write(state.slot_of_expert);
  write(state.expert_in_slot);
  if (count == 0) return;

  std::vector<Transfer> transfers(count);
  for (int slot = 0; slot < count; ++slot) transfers[slot] = {slot, slot, kNoId};
  const auto items = upload<Transfer>(device_, transfers);
  const auto length = upload<int>(device_, std::array{count});
  backend_.run(FetchExperts{{length.get(), items.get()},
                            layer.experts->cached_bank().bank(0, layer.slots),
                            layer.experts->mapped_bank(0)},
               {});
  backend_.synchronize();
}

MissPath ExpertCache::path_for(const HostExperts& experts, std::int64_t tokens, int top_k) const {
  return choose_miss_path(tokens, top_k, static_cast<int>(experts.on_host().count()), costs_);
}

void ExpertCache::begin_pass(Stream& stream) {
  if (!seen_counts_) {
    seen_counts_ = stream.allocate_pinned(2 * sizeof(CacheCounts));
    std::uninitialized_value_construct_n(static_cast<CacheCounts*>(seen_counts_.get()), 2);
  }
  // The pass before the last one has asked for this copy.
  passes_ = (passes_ + 1) % 2;
  CacheCounts& seen = static_cast<CacheCounts*>(seen_counts_.get())[passes_];
  watch_.update(seen);
  stream.copy(&seen, counts_.get(), sizeof seen);
}

bool ExpertCache::join(GemvChain& chain, const HostExperts& experts,
                       const OpContext& context) const {
  const Layer& layer = *std::ranges::find(layers_, &experts, &Layer::experts);
  if (!may_join() || layer.state.forgets) return false;
  const Gemm& first = chain.output_projection;
  chain.experts = experts.cached_bank().bank(0, layer.slots);
  chain.cache = {layer.state.slot_of_expert, counts_.get(), channel_.on_device(),
                 request_for(experts, first.tokens, chain.top_k.rule.top_k, first.dtype, context),
                 HostChannel::kTimeoutSeconds};
  return true;
}

Prefetcher::Source ExpertCache::source_of(std::size_t index) const {
  if (index == layers_.size()) return {};
  return {layers_[index].experts, layers_[index].seen_slots};
}

void ExpertCache::prefetch(std::int64_t tokens, int top_k, Stream& stream) {
  if (!prefetcher_ || path_for(*layers_.front().experts, tokens, top_k) != MissPath::kPrefetch)
    return;
  // Such a step changes no layer's cache.
  for (Layer& layer : layers_) {
    std::vector<std::int32_t>& seen = layer.seen_slots;
    seen.assign(layer.experts->cached_bank().count(), kNoId);
    if (!layer.state.forgets)
      stream.copy(seen.data(), layer.state.slot_of_expert, std::span(seen).size_bytes());
  }
  stream.synchronize();
  prefetcher_->start(source_of(0));
  staged_ = layers_.front().experts;
}

bool ExpertCache::forward(const HostExperts& experts, ExpertCall call, std::int64_t tokens,
                          const CallPlan& plan, const OpContext& context) {
  const auto layer = std::ranges::find(layers_, &experts, &Layer::experts);
  const Workspace workspace(experts, context);
  const int top_k = call.routing.top_k;
  // A call that is too long to scan takes every expert.
  call.routing.tokens = tokens * top_k <= kMaxChunkPairs ? static_cast<int>(tokens) : 0;
  const bool is_short = staged_ == nullptr && path_for(experts, tokens, top_k) == MissPath::kSplit;
  const bool hands_off = is_short && !context.batch_invariant && call.routing.scores != nullptr;
  if (hands_off || (is_short && !layer->state.forgets)) place(*layer, call, hands_off, workspace);
  if (!hands_off) {
    assemble(layer - layers_.begin(), call.routing, workspace);
    experts.on_device().forward(call, tokens, plan, workspace.rest, workspace.layer);
    return false;
  }
  const Experts& cached = experts.cached_bank();
  call.routing.ids = {workspace.pair_slots};
  call.routing.expert_map = {};
  cached.forward(call, tokens, cached.plan({tokens, top_k, call.dtype}, context), workspace.rest,
                 layer->state.forgets ? workspace.layer : layer->slots);
  return true;
}

void ExpertCache::place(const Layer& layer, const ExpertCall& call, bool hands_off,
                        const Workspace& workspace) {
  const HostExperts& experts = *layer.experts;
  const Routing& routing = call.routing;
  const auto columns = static_cast<int>(experts.on_host().hidden_size());
  backend_.run(PlaceExperts{.routing = routing_to(experts.on_device(), 0, routing),
                            .layer_experts = static_cast<int>(experts.on_host().count()),
                            .cache = layer.state,
                            .costs = costs_,
                            .fetches = workspace.list,
                            .slots = workspace.pair_slots,
                            .handoff = hands_off ? channel_.on_device() : Handoff{},
                            .request = request_for(experts, routing.tokens, routing.top_k,
                                                   call.dtype, workspace.rest),
                            .input = {call.x, columns, call.norms.input}},
               workspace.rest);
  std::byte* slots = layer.state.forgets ? workspace.layer : layer.slots;
  backend_.run(
      FetchExperts{workspace.list, experts.cached_bank().bank(0, slots), experts.mapped_bank(0)},
      workspace.rest);
}

void ExpertCache::assemble(std::size_t index, const Routing& routing, const Workspace& workspace) {
  const Layer& layer = layers_[index];
  const Experts& experts = layer.experts->on_device();
  for (int bank = 0; bank < experts.bank_count(); ++bank) {
    const bool is_cached = bank == 0 && !layer.state.forgets;
    backend_.run(ListExperts{routing_to(experts, bank, routing),
                             is_cached ? layer.state.slot_of_expert : nullptr, workspace.list},
                 workspace.rest);
    const FetchExperts fetch{workspace.list, experts.bank(bank, workspace.layer),
                             layer.experts->mapped_bank(bank), layer.slots};
    if (bank == 0 && prefetcher_ && staged_ == layer.experts) {
      prefetcher_->fetch(fetch, source_of(index + 1), workspace.rest);
      staged_ = source_of(index + 1).experts;
    } else {
      backend_.run(fetch, workspace.rest);
    }
  }
}

void ExpertCache::add_host_results(const ExpertCall& call, int tokens,
                                   const OpContext& context) const {
  const auto columns = static_cast<int>(layers_.front().experts->on_host().hidden_size());
  backend_.run(AddHostResults{channel_.on_device(), tokens * columns, call.dtype, call.y,
                              call.norms.output, HostChannel::kTimeoutSeconds},
               context);
}

ExpertCacheUsage ExpertCache::usage(Stream* stream) const {
  CacheCounts counts{};
  if (stream == nullptr) {
    backend_.download(&counts, counts_.get(), sizeof counts);
  } else {
    stream->copy(&counts, counts_.get(), sizeof counts);
    stream->synchronize();
  }
  ExpertCacheUsage usage{.bytes = bytes_,
                         .hits = static_cast<std::int64_t>(counts.hits),
                         .fetched = static_cast<std::int64_t>(counts.fetched),
                         .on_cpu = static_cast<std::int64_t>(counts.on_host)};
  for (const Layer& layer : layers_) {
    usage.experts += layer.experts->on_host().count();
    usage.slots += layer.state.forgets ? 0 : layer.state.slots;
  }
  return usage;
}

}  // namespace switchglu::nn
