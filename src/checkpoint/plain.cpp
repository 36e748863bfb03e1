#include "checkpoint/plain.h"

#include <algorithm>
#include <set>
#include <vector>

#include "checkpoint/import.h"
#include "checkpoint/importers/importers.h"
#include "checkpoint/ngram_table.h"
#include "core/refuse.h"

namespace switchglu {
namespace {

/// Moves the tensors of the module `name` out of `weights`.
Weights extract(Weights& weights, std::string_view name) {
  const auto entries = entries_under(weights, name);
  Weights module(entries.begin(), entries.end());
  module.erase(join_name(name, kSelectionBias));
  for (const auto& [tensor, view] : module) weights.erase(tensor);
  return module;
}

Weights without_experts(const Checkpoint& checkpoint) {
  Weights rest = checkpoint.tensors();
  for (const std::string& prefix : list_layers(checkpoint)) {
    if (const auto fused = find_fused(checkpoint.catalog(), prefix)) {
      for (const std::string& name : fused->all()) rest.erase(name);
      continue;
    }
    for (const ProjectionNames& projection : find_layer(checkpoint.catalog(), prefix)) {
      for (const std::string& module : projection.modules) extract(rest, module);
    }
  }
  return rest;
}

PlainMatrix describe(const Module& module, const DeclaredFormat& declared) {
  const bool is_stacked = module.weight->shape.rank() > 2;
  const Projection projection = is_stacked ? Projection(module, {}) : Projection({module});
  return {projection, projection.describe(declared, importers::solve_columns(module, declared)),
          is_stacked};
}

double mean_of(const Weights& weights, const Names& endings) {
  double sum = 0;
  std::int64_t count = 0;
  for (const auto& [name, tensor] : weights) {
    const auto ends_name = [&](const std::string& end) { return name.ends_with(end); };
    if (std::ranges::none_of(endings, ends_name)) continue;
    for (const float value : import_floats(weights, name, tensor.shape.elements())) sum += value;
    count += tensor.shape.elements();
  }
  return sum / static_cast<double>(std::max<std::int64_t>(count, 1));
}

}  // namespace

bool has_shifted_norms(const Checkpoint& checkpoint) {
  const Family& family = checkpoint.config().family();
  if (!family.mlx || family.mlx->shifted.empty()) return false;
  // The converters that add the 1 also rename the experts.
  const std::string experts = fmt::format(".{}.", family.tensors.experts);
  const auto is_renamed = [&](const auto& entry) {
    return entry.first.find(experts) != std::string_view::npos;
  };
  if (std::ranges::none_of(checkpoint.catalog(), is_renamed)) return false;
  if (!family.mlx->shift_varies) return true;
  if (const Json stated = checkpoint.config().find({"preshifted_norm_weights"}))
    return stated.flag(false);

  // Qwen3.8-Flash-Next is published with a mean of about 0.2.
  constexpr double kMaxUnshifted = 0.5;
  constexpr double kMinShifted = 0.85;
  const double mean = mean_of(checkpoint.tensors(), family.mlx->shifted);
  if (mean > kMaxUnshifted && mean < kMinShifted) {
    refuse(
        "the norms' weights have a mean of {:.2f}, which does not show whether the conversion to "
        "MLX's layout added 1 to them: set preshifted_norm_weights in config.json to true or false",
        mean);
  }
  return mean >= kMinShifted;
}

PlainTensors plain_tensors(const Checkpoint& checkpoint) {
  Weights rest = without_experts(checkpoint);
  checkpoint.check_readable("");
  std::erase_if(rest, [](const auto& entry) { return is_in_ngram_table(entry.first); });
  std::set<std::string> quantized;
  for (const auto& [name, tensor] : rest) {
    if (importers::marks_quantized(rest, name)) quantized.insert(name.substr(0, name.rfind('.')));
  }

  PlainTensors plain;
  const Config& config = checkpoint.config();
  const Scheme scheme = config.scheme();
  for (const std::string& name : quantized) {
    const Module module = importers::import_module({extract(rest, name), scheme, name});
    plain.emplace(join_name(name, "weight"), describe(module, config.format({&name, 1}, {})));
    if (module.bias) plain.emplace(module.bias.name, *module.bias);
  }
  for (const auto& [name, tensor] : rest) {
    if (!is_leftover(name)) plain.emplace(name, tensor);
  }
  return plain;
}

}  // namespace switchglu
