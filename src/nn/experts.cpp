#include "nn/experts.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/arena.h"
#include "ops/activation.h"
#include "ops/rearrange.h"
#include "ops/rows.h"

namespace switchglu::nn {

namespace {

/// What a chunk of a call of several banks needs, ahead of each bank's own workspace.
struct BanksWorkspace {
  BanksWorkspace(void* buffer, const CallShape& shape, std::int64_t hidden_size)
      : arena(buffer),
        rows(arena.take<std::byte>(shape.tokens * shape.top_k * hidden_size *
                                   static_cast<int>(size_of(shape.dtype)))),
        sums(arena.take<float>(shape.tokens * hidden_size)),
        rest(arena.take<std::byte>(0)) {}

  Arena arena;
  void* rows;   ///< the result of each bank but the first
  float* sums;  ///< of the banks so far
  void* rest;
};

void run_chunks(const Backend& backend, const ExpertBank& bank, ExpertCall call,
                std::int64_t tokens, const CallPlan& plan, const OpContext& context) {
  const std::int64_t hidden_size = bank.gate.spec.columns;
  call.routing.experts = static_cast<int>(bank.gate.spec.experts);
  for (std::int64_t first = 0; first < tokens; first += plan.chunk_tokens) {
    const std::int64_t count = std::min<std::int64_t>(plan.chunk_tokens, tokens - first);
    run_chunk(backend, bank, chunk_of(call, first, count, hidden_size, hidden_size), plan, context);
  }
}

}  // namespace

std::vector<SlotContents> Experts::contents_of(const StoredGlu& layer) {
  std::vector<SlotContents> contents;
  for (const StoredBank& bank : layer.banks) {
    const StoredBank folded = fold_down_order(bank);
    contents.push_back(layer.activation.has_gate()
                           ? SlotContents{folded.gate, folded.up, folded.down}
                           : SlotContents{folded.gate, folded.down});
  }
  return contents;
}

std::vector<std::int32_t> Experts::slot_maps_of(const StoredGlu& layer) {
  if (layer.banks.size() == 1) return {};
  const std::int64_t experts = layer.experts();
  std::vector<std::int32_t> maps(layer.banks.size() * experts, kNoId);
  for (std::size_t bank = 0; bank < layer.banks.size(); ++bank) {
    for (int index = 0; const std::int32_t id : layer.banks[bank].ids) {
      maps[bank * experts + id] = index++;
    }
  }
  return maps;
}

Experts::Experts(std::span<const PackedMatrix> matrices, const std::int32_t* slot_maps,
                 const Activation& activation, Device device)
    : device_(device) {
  const std::size_t step = GluMatrices::count(activation);
  for (std::size_t i = 0; i < matrices.size(); i += step) count_ += matrices[i].spec.experts;
  for (std::size_t i = 0; i < matrices.size(); i += step) {
    PackedMatrix up = matrices[i + step - 2];
    if (!activation.has_gate() && up.spec.is_permuted())
      up.spec.column_order = ColumnOrder::kLikeGate;
    banks_.push_back({matrices[i], up, matrices[i + step - 1], activation,
                      slot_maps == nullptr ? nullptr : slot_maps + i / step * count_});
  }
}

CallPlan Experts::plan(const CallShape& shape, const OpContext& context) const {
  CallPlan plan = plan_call(banks_.front().spec(), shape, device_, context);
  if (banks_.size() == 1) return plan;
  constexpr std::int64_t kMaxRowElements = std::int64_t{1} << 24;
  CallShape chunk = shape;
  chunk.tokens = std::min(shape.tokens, kMaxRowElements / (shape.top_k * hidden_size()));
  std::size_t bank_bytes = 0;
  for (const ExpertBank& bank : banks_) {
    bank_bytes =
        std::max(bank_bytes, plan_call(bank.spec(), chunk, device_, context).workspace_bytes);
  }
  plan.chunk_tokens = static_cast<int>(chunk.tokens);
  plan.defers_norms = false;
  plan.workspace_bytes = BanksWorkspace(nullptr, chunk, hidden_size()).arena.used() + bank_bytes;
  return plan;
}

Plan Experts::explain(const CallPlan& plan, std::int64_t tokens, const Options& options) const {
  Plan words = nn::explain(plan, tokens, explain_path(banks_.front().spec(), options));
  if (banks_.size() > 1)
    words.reason += fmt::format("; the experts have {} formats, which run in turn", banks_.size());
  return words;
}

ExpertBank Experts::bank(int index, const std::byte* copy) const {
  const ExpertBank& own = banks_[index];
  return copy == nullptr ? own : own.at(copy + (own.gate.data - banks_.front().gate.data));
}

void Experts::forward(ExpertCall call, std::int64_t tokens, const CallPlan& plan,
                      const OpContext& context, const std::byte* copy) const {
  if (banks_.size() == 1) {
    run_chunks(backend_for(device_), bank(0, copy), call, tokens, plan, context);
    return;
  }
  for (std::int64_t first = 0; first < tokens; first += plan.chunk_tokens) {
    const std::int64_t count = std::min<std::int64_t>(plan.chunk_tokens, tokens - first);
    run_banks(chunk_of(call, first, count, hidden_size(), hidden_size()), context, copy);
  }
}

/// The number of banks has no bound, so a plan cannot hold theirs. Each is planned here as a layer.
void Experts::run_banks(const ExpertCall& call, const OpContext& context,
                        const std::byte* copy) const {
  const Backend& backend = backend_for(device_);
  const Routing& routing = call.routing;
  const CallShape shape{routing.tokens, routing.top_k, call.dtype, routing.expert_map.size};
  const BanksWorkspace workspace(context.workspace, shape, hidden_size());
  const bool has_scores = routing.scores != nullptr;
  TensorElements<void> sum{call.y, call.dtype};
  for (int index = 0; index < bank_count(); ++index) {
    const ExpertBank bank = this->bank(index, copy);
    const bool is_first = index == 0;
    ExpertCall own = call;
    own.routing.slot_map = {{bank.slot_of_expert}, static_cast<int>(count_)};
    own.y = is_first ? call.y : workspace.rows;
    run_chunks(backend, bank, own, routing.tokens, plan_call(bank.spec(), shape, device_, context),
               context.with_workspace(workspace.rest));
    if (is_first) continue;

    // Without scores only one bank writes a row that is not zero, so adding in y is exact.
    const TensorElements<const void> so_far{sum.data, sum.dtype};
    sum = !has_scores || index + 1 == bank_count() ? TensorElements<void>{call.y, call.dtype}
                                                   : TensorElements<void>{workspace.sums};
    backend.run(Add{(has_scores ? routing.tokens : routing.pairs()) * hidden_size(),
                    so_far,
                    {workspace.rows, call.dtype},
                    sum},
                context);
  }
}

StoredGlu Experts::unpack() const {
  StoredGlu layer{{}, activation()};
  for (const ExpertBank& weights : banks_) {
    StoredGlu bank =
        StoredGlu::of(nn::unpack(weights.gate, device_), nn::unpack(weights.up, device_),
                      nn::unpack(weights.down, device_), activation());
    if (banks_.size() == 1) return bank;
    const auto slots = download<std::int32_t>(device_, weights.slot_of_expert, count_);
    for (std::int32_t id = 0; id < count_; ++id) {
      if (slots[id] != kNoId) bank.banks[0].ids.at(slots[id]) = id;
    }
    layer.banks.push_back(bank.banks[0]);
  }
  return layer;
}

std::int64_t Experts::expert_bytes() const {
  std::int64_t bytes = 0;
  for (const ExpertBank& bank : banks_)
    bytes += bank.gate.spec.experts * bank.spec().expert_bytes();
  return bytes / count_;
}

void Experts::append_to(Descriptor& descriptor) const {
  const auto [kind, alpha, limit] = activation();
  descriptor.insert(descriptor.end(), {static_cast<int>(device_.kind), device_.index,
                                       static_cast<int>(kind), has_alpha(kind) ? bits_of(alpha) : 0,
                                       has_limit(kind) ? bits_of(limit) : 0, std::ssize(banks_)});
  for (const ExpertBank& bank : banks_) {
    for (const PackedMatrix* matrix : {&bank.gate, &bank.up, &bank.down})
      nn::append_to(descriptor, matrix->spec);
  }
}

std::string Experts::describe() const {
  std::string text;
  for (const ExpertBank& bank : banks_) {
    if (activation().has_gate()) text += fmt::format("gate {}; ", nn::describe(bank.gate.spec));
    text +=
        fmt::format("up {}; down {}; ", nn::describe(bank.up.spec), nn::describe(bank.down.spec));
  }
  const auto [kind, alpha, limit] = activation();
  return fmt::format("{}{}{}{}; on {}", text, to_string(kind),
                     has_alpha(kind) ? fmt::format(", alpha {}", alpha) : "",
                     has_limit(kind) ? fmt::format(", limit {}", limit) : "", to_string(device_));
}

void append_to(Descriptor& descriptor, const MatrixSpec& spec) {
  const auto& [format, experts, rows, columns, has_bias, order, exceeds_float16, exceeds_bfloat16,
               exceeds_e4m3] = spec;
  const auto& [codec, group_size, scale_type, offset_type, is_symmetric] = format;
  const auto append = [&](auto... fields) {
    (descriptor.push_back(static_cast<std::int64_t>(fields)), ...);
  };
  append(codec, group_size, scale_type, offset_type, is_symmetric, experts, rows, columns, has_bias,
         order);
}

std::string describe(const MatrixSpec& spec) {
  constexpr std::array kOrders{"", ", act-order", ", in gate's act-order"};
  return fmt::format("{} x {} x {} in {}{}{}{}{}{}", spec.experts, spec.rows, spec.columns,
                     to_string(spec.format), spec.has_bias ? " with a bias" : "",
                     kOrders[static_cast<int>(spec.column_order)],
                     spec.exceeds_float16 ? ", past float16's range" : "",
                     spec.exceeds_bfloat16 ? ", past bfloat16's range" : "",
                     spec.exceeds_e4m3 ? ", past FP8's range" : "");
}

}  // namespace switchglu::nn
