#include "layer/experts.h"

#include <fmt/format.h>

#include "backend/ids.h"
#include "formats/activate.h"
#include "formats/rearrange.h"
#include "layer/backends.h"
#include "layer/packing.h"

namespace switchglu {

std::vector<StoredProjection> projections_to_pack(const StoredGlu& layer) {
  std::vector<StoredProjection> projections;
  for (const StoredBank& bank : layer.banks) {
    const StoredBank folded = fold_down_order(bank);
    projections.insert(projections.end(), {folded.gate, folded.up, folded.down});
  }
  return projections;
}

Experts::Experts(std::span<const PackedMatrix> matrices, const std::int32_t* maps,
                 const Activation& activation, const LoadOptions& options)
    : banks_{.weights = {}, .specs = {}, .maps = maps},
      signature_{options.device, 0, matrices[0].spec.columns, matrices[0].spec.columns},
      batch_invariant_(options.batch_invariant) {
  for (std::size_t i = 0; i < matrices.size(); i += 3) {
    banks_.weights.push_back({matrices[i], matrices[i + 1], matrices[i + 2], activation});
    banks_.specs.push_back(banks_.weights.back().spec());
    signature_.experts += matrices[i].spec.experts;
  }
}

Experts Experts::over(std::span<const PackedMatrix> matrices, const std::int32_t* maps) const {
  return {matrices, maps, activation(), {.device = device(), .batch_invariant = batch_invariant_}};
}

Plan Experts::plan(std::int64_t tokens, int top_k, DType dtype, const Options& options) const {
  return plan_banks(banks_.specs, request(tokens, top_k, dtype, options));
}

std::size_t Experts::workspace_bytes(std::int64_t tokens, int top_k, DType dtype,
                                     const Options& options) const {
  return banks_workspace_bytes(banks_.specs, request(tokens, top_k, dtype, options));
}

void Experts::forward(const Arguments& arguments, const Context& context,
                      const Options& options) const {
  execute_banks(banks_, signature_, batch_invariant_, arguments, context, options);
}

StoredGlu Experts::unpack() const {
  StoredGlu layer{{}, activation()};
  for (const PackedGlu& weights : banks_.weights) {
    StoredGlu bank = StoredGlu::of(switchglu::unpack(weights.gate, device()),
                                   switchglu::unpack(weights.up, device()),
                                   switchglu::unpack(weights.down, device()), activation());
    if (banks_.weights.size() == 1) return bank;
    const std::vector<std::int32_t> map =
        download(backend_for(device()), banks_.maps + layer.banks.size() * count(), count());
    for (std::int32_t id = 0; id < count(); ++id) {
      if (map[id] != kNowhere) bank.banks[0].ids.at(map[id]) = id;
    }
    layer.banks.push_back(bank.banks[0]);
  }
  return layer;
}

std::int64_t Experts::expert_bytes() const {
  std::int64_t bytes = 0;
  for (const GluSpec& bank : banks_.specs) bytes += bank.experts() * bank.expert_bytes();
  return bytes / count();
}

std::string Experts::describe() const {
  std::string text;
  for (const GluSpec& bank : banks_.specs) {
    text += fmt::format("gate {}; up {}; down {}; ", to_string(bank.gate), to_string(bank.up),
                        to_string(bank.down));
  }
  const auto [kind, alpha, limit] = activation();
  return fmt::format("{}{}{}{}; on {}{}", text, to_string(kind),
                     has_alpha(kind) ? fmt::format(", alpha {}", alpha) : "",
                     has_limit(kind) ? fmt::format(", limit {}", limit) : "", to_string(device()),
                     batch_invariant_ ? ", batch invariant" : "");
}

std::string to_string(const MatrixSpec& spec) {
  constexpr std::array kOrders{"", ", act-order", ", in gate's act-order"};
  return fmt::format("{} x {} x {} in {}{}{}{}{}", spec.experts, spec.rows, spec.columns,
                     to_string(spec.format), spec.has_bias ? " with a bias" : "",
                     kOrders[static_cast<int>(spec.column_order)],
                     spec.exceeds_float16 ? ", past float16's range" : "",
                     spec.exceeds_bfloat16 ? ", past bfloat16's range" : "");
}

}  // namespace switchglu
