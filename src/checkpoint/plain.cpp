#include "checkpoint/plain.h"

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
  for (const std::string& layer : list_layers(checkpoint)) {
    const std::string prefix = checkpoint.module_of(layer, false);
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

}  // namespace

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
