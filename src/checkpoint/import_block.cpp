#include "checkpoint/import_block.h"

#include <fmt/ranges.h>

#include <array>
#include <set>
#include <string>

#include "checkpoint/import.h"
#include "core/refuse.h"
#include "ops/top_k.h"

namespace switchglu {
namespace {

constexpr std::array kExperts{"switch_mlp", "experts"};
constexpr std::array kRouters{"gate", "router.layer", "router"};
constexpr std::array kShared{"shared_expert", "shared_experts"};
constexpr std::array kSharedGates{"shared_expert_gate"};

/// The modules of a block. Those that it lacks are empty.
struct BlockNames {
  std::string experts, router, shared, shared_gate;
  std::string selection_bias = {};  ///< the tensor that it would be
};

std::string first_of(const Catalog& catalog, std::string_view prefix,
                     std::span<const char* const> children, std::string_view usual = {}) {
  // The family's own name starts with the block's.
  const std::string own(usual.substr(usual.find('.') + 1));
  for (const std::string& child :
       Names(own.empty() ? 0 : 1, own) + Names(children.begin(), children.end())) {
    std::string name = join_name(prefix, child);
    if (!entries_under(catalog, name).empty()) return name;
  }
  return {};
}

BlockNames find_block(const Catalog& catalog, std::string_view prefix, const TensorMap& family) {
  BlockNames names{first_of(catalog, prefix, kExperts, family.experts),
                   first_of(catalog, prefix, kRouters, family.router),
                   first_of(catalog, prefix, kShared), first_of(catalog, prefix, kSharedGates)};
  const std::optional<FusedNames> fused = find_fused(catalog, prefix);
  if (fused) {
    names.experts = prefix;
  } else if (names.experts.empty()) {
    const std::string layer = layer_prefixes(catalog).front();
    const std::size_t dot = layer.rfind('.');
    refuse("there is no {} under '{}': expected a prefix such as '{}'", fmt::join(kExperts, " or "),
           prefix, layer.substr(0, dot == std::string::npos ? 0 : dot));
  }
  if (names.router.empty()) {
    refuse("there is no router under '{}': expected {}", prefix, fmt::join(kRouters, ", "));
  }
  if (names.shared.empty() && !names.shared_gate.empty()) {
    refuse("there is {}, but no shared expert", names.shared_gate);
  }
  std::set<std::string, std::less<>> modules{names.router, names.shared_gate};
  const auto add = [&](const LayerNames& layer) {
    for (const auto& projection : layer) {
      modules.insert(projection.modules.begin(), projection.modules.end());
    }
  };
  // MiniMax keeps the bias beside its router.
  names.selection_bias = join_name(names.router, kSelectionBias);
  if (const std::string beside = join_name(prefix, kSelectionBias);
      catalog.contains(beside) && !catalog.contains(names.selection_bias)) {
    names.selection_bias = beside;
  }
  std::set<std::string, std::less<>> tensors{names.selection_bias};
  if (fused) {
    for (const std::string& name : fused->all()) tensors.insert(name);
  } else {
    add(find_layer(catalog, names.experts));
  }
  if (!names.shared.empty()) add(find_expert(catalog, names.shared));
  modules.erase("");
  for (const auto& [name, rank] : entries_under(catalog, prefix)) {
    if (is_leftover(name)) continue;
    if (!tensors.contains(name) && !modules.contains(name.substr(0, name.rfind('.')))) {
      refuse("{} is not part of a router, its experts or a shared expert", name);
    }
  }
  return names;
}

/// Reads what goes with experts that have been imported.
class BlockReader {
 public:
  BlockReader(const Weights& weights, const Catalog& catalog, const Config& config,
              const LoadOptions& options, const StoredGlu& experts)
      : weights_(weights),
        catalog_(catalog),
        config_(config),
        options_(options),
        experts_(experts) {}

  /// The keywords describe the experts. A router often has a format of its own.
  [[nodiscard]] StoredProjection matrix(const std::string& name, bool is_router) const {
    const std::int64_t rows = is_router ? experts_.experts() : 1;
    const auto entries = entries_under(weights_, name);
    Weights tensors(entries.begin(), entries.end());
    if (is_router) tensors.erase(join_name(name, kSelectionBias));
    return import_matrix(tensors, config_, name, rows,
                         {experts_.hidden_size(), "the experts' inputs"});
  }

  [[nodiscard]] std::vector<float> selection_bias(const std::string& name) const {
    return weights_.contains(name) ? import_floats(weights_, name, experts_.experts())
                                   : std::vector<float>();
  }

  [[nodiscard]] StoredGlu shared(const std::string& name) const {
    const LoadOptions activation{.activation = options_.activation,
                                 .swiglu_alpha = options_.swiglu_alpha,
                                 .swiglu_limit = options_.swiglu_limit};
    StoredGlu expert = import_glu(weights_, find_expert(catalog_, name), config_, activation);
    if (expert.hidden_size() != experts_.hidden_size()) {
      refuse("{} has {} inputs: expected {}, like the experts", name, expert.hidden_size(),
             experts_.hidden_size());
    }
    return expert;
  }

 private:
  const Weights& weights_;
  const Catalog& catalog_;
  const Config& config_;
  const LoadOptions& options_;
  const StoredGlu& experts_;
};

StoredBlock read_block(const BlockReader& reader, const BlockNames& names, const StoredGlu& experts,
                       const RoutingRule& rule) {
  const std::int64_t count = experts.experts();
  StoredBlock block{
      .rule = rule,
      .experts = experts,
      .router = reader.matrix(names.router, true),
      .selection_bias = reader.selection_bias(names.selection_bias),
      .shared = names.shared.empty() ? std::nullopt : std::optional(reader.shared(names.shared)),
      .shared_gate = names.shared_gate.empty()
                         ? std::nullopt
                         : std::optional(reader.matrix(names.shared_gate, false))};
  check_rule(rule, count, !block.selection_bias.empty());
  return block;
}

void check_none_missing(const StoredBlock& block, const BlockNames& names, std::string_view prefix,
                        const Config& config) {
  const TensorMap& tensors = config.family().tensors;
  const auto check = [&](bool is_missing, std::string_view parent, std::string_view child) {
    if (is_missing)
      refuse("{} is missing, though this {} block has one", join_name(parent, child),
             config.model_type());
  };
  check(config.has_bias(tensors.router) && !block.router.spec.has_bias, names.router, "bias");
  check(tensors.has_selection_bias && block.selection_bias.empty(), names.router, kSelectionBias);
  for (const char* shared : kShared) {
    check(config.has_shared(fmt::format("mlp.{}.down_proj", shared)) && !block.shared, prefix,
          shared);
  }
  check(config.has_shared(join_name("mlp", kSharedGates[0])) && !block.shared_gate, prefix,
        kSharedGates[0]);
}

}  // namespace

StoredBlock import_block(const Weights& weights, std::string_view prefix, const RoutingRule& rule,
                         const LoadOptions& options) {
  return import_block(Checkpoint(weights, Config()), prefix, rule, options);
}

StoredBlock import_block(const Checkpoint& checkpoint, std::string_view name,
                         const std::optional<RoutingRule>& rule, const LoadOptions& options) {
  const std::string prefix = checkpoint.module_of(name, true);
  if (options.experts) refuse("a block's router needs all its experts: only a layer takes a range");
  const Config config = checkpoint.config().with(options);
  config.check_scheme();
  const BlockNames names = find_block(checkpoint.catalog(), prefix, config.family().tensors);
  checkpoint.check_readable(prefix);
  const RoutingRule chosen = rule ? *rule : config.routing_rule();
  const StoredGlu experts = import_glu(checkpoint, names.experts, options);
  StoredBlock block =
      read_block({checkpoint.tensors(), checkpoint.catalog(), config, options, experts}, names,
                 experts, chosen);
  check_none_missing(block, names, prefix, config);
  return block;
}

}  // namespace switchglu
