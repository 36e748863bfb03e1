#include "checkpoint/import.h"

#include <array>
#include <utility>

#include "checkpoint/finite.h"
#include "checkpoint/importers/importers.h"
#include "checkpoint/projection.h"
#include "core/refuse.h"

namespace switchglu {
namespace {

Projection find_projection(const Weights& weights, const ProjectionNames& names,
                           const Config& config, const std::optional<ExpertRange>& wanted) {
  const Scheme scheme = config.scheme();
  const auto import = [&](const std::string& name) {
    return importers::import_module({weights, scheme, name});
  };
  if (names.is_stacked) return {import(names.modules.front()), wanted};
  const auto [first, end] =
      choose_experts(wanted, std::ssize(names.modules), "the layer of " + names.modules.front());
  std::vector<Module> modules;
  for (auto expert = first; expert < end; ++expert)
    modules.push_back(import(names.modules[expert]));
  return Projection(std::move(modules));
}

/// A checkpoint's own declaration may pass over a whole layer, but a caller who gives a format for
/// one expects it to be quantized.
void check_quantized(const LoadOptions& options, bool is_quantized, const Part& weight) {
  const bool gives_format =
      options.mode ? *options.mode != "none"
                   : options.bits.value_or(0) != 0 || options.group_size.value_or(0) != 0;
  if (gives_format && !is_quantized) {
    refuse(
        "{} is not quantized: mode, bits and group_size describe a layer's weights, and do not "
        "quantize them",
        weight.name);
  }
}

/// A layer whose shapes and types are sound, and whose values are not yet read.
class Layer {
 public:
  Layer(const Weights& weights, const LayerNames& names, const Config& config,
        const LoadOptions& options)
      : gate_(find_projection(weights, names[0], config, options.experts)),
        up_(find_projection(weights, names[1], config, options.experts)),
        down_(find_projection(weights, names[2], config, options.experts)) {
    const auto declared = [&](const ProjectionNames& projection) {
      return config.format(std::array{projection.modules.front(), projection.alias}, options);
    };
    describe({declared(names[0]), declared(names[1]), declared(names[2])}, config, options);
  }

  Layer(const std::array<Module, 3>& stacks, const Config& config, const LoadOptions& options)
      : gate_(stacks[0], options.experts),
        up_(stacks[1], options.experts),
        down_(stacks[2], options.experts) {
    const DeclaredFormat declared = Config().format({}, options);
    describe({declared, declared, declared}, config, options);
  }

  [[nodiscard]] const GluSpec& spec() const { return spec_; }

  [[nodiscard]] StoredGlu read() const {
    return {gate_.read(spec_.gate), up_.read(spec_.up), down_.read(spec_.down), spec_.activation};
  }

 private:
  void describe(const std::array<DeclaredFormat, 3>& declared, const Config& config,
                const LoadOptions& options) {
    const Activation activation = config.activation(options);
    check_match(up_, "experts", up_.stored_experts(), gate_.stored_experts());
    check_match(down_, "experts", down_.stored_experts(), gate_.stored_experts());
    check_match(up_, "rows", up_.rows(), gate_.rows());
    // A packed row does not tell its length, but each projection's inputs are another's outputs.
    spec_ = {gate_.describe(declared[0], outputs_of(down_)),
             up_.describe(declared[1], outputs_of(down_)),
             down_.describe(declared[2], outputs_of(gate_)), activation};
    check_quantized(options, gate_.module().scales || up_.module().scales || down_.module().scales,
                    gate_.module().weight);
  }

  static mlx::Columns outputs_of(const Projection& projection) {
    return {projection.rows(), "the rows of " + projection.module().weight.name};
  }

  void check_match(const Projection& projection, std::string_view what, std::int64_t count,
                   std::int64_t gate_count) const {
    if (count == gate_count) return;
    refuse("{} has {} {}: expected {}, like {}", projection.module().weight.name, count, what,
           gate_count, gate_.module().weight.name);
  }

  Projection gate_, up_, down_;
  GluSpec spec_;
};

/// Without this a layer that lost its last experts would load, and give zeros for their ids.
void check_none_lost(const Config& config, const ProjectionNames& names) {
  if (names.is_stacked) return;
  const int stated = config.experts().value_or(0);
  if (std::ssize(names.modules) < stated) {
    refuse("the experts end at {}, but config.json says that there are {}", names.modules.back(),
           stated);
  }
}

Layer open_layer(const Checkpoint& checkpoint, std::string_view prefix,
                 const LoadOptions& options) {
  const Config& config = checkpoint.config();
  config.check_scheme();
  if (const auto joint = find_joint(checkpoint.catalog(), prefix)) {
    check_none_foreign(checkpoint, prefix);
    return {importers::from_joint(checkpoint.tensors(), *joint, config), config, options};
  }
  const LayerNames names = find_layer(checkpoint.catalog(), prefix);
  for (const ProjectionNames& projection : names) {
    for (const std::string& module : projection.modules) check_none_foreign(checkpoint, module);
  }
  check_none_lost(config, names.front());
  return {checkpoint.tensors(), names, config, options};
}

}  // namespace

void check_none_foreign(const Checkpoint& checkpoint, std::string_view prefix) {
  for (const auto& [name, tensor] : entries_under(checkpoint.foreign_tensors(), prefix)) {
    refuse("{} is {} with {} dimensions, which no supported format has", name, tensor.dtype,
           tensor.rank);
  }
}

std::vector<std::string> list_layers(const Checkpoint& checkpoint) {
  checkpoint.config().check_scheme();
  return layer_prefixes(checkpoint.catalog());
}

StoredGlu import_glu(const Weights& weights, std::string_view prefix, const LoadOptions& options) {
  return import_glu(weights, find_layer(catalog_of(weights), prefix), Config(), options);
}

StoredGlu import_glu(const Weights& weights, const LayerNames& names, const Config& config,
                     const LoadOptions& options) {
  return Layer(weights, names, config, options).read();
}

StoredGlu import_glu(const Checkpoint& checkpoint, std::string_view prefix,
                     const LoadOptions& options) {
  return open_layer(checkpoint, prefix, options).read();
}

GluSpec describe_glu(const Checkpoint& checkpoint, std::string_view prefix,
                     const LoadOptions& options) {
  return open_layer(checkpoint, prefix, options).spec();
}

StoredProjection import_matrix(const Weights& weights, const Config& config,
                               const std::string& name, std::int64_t rows,
                               const mlx::Columns& columns) {
  const Projection projection =
      find_projection(weights, {.modules = {name}, .is_stacked = false}, config, {});
  if (projection.rows() != rows) {
    refuse("{} has {} rows: expected {}", projection.module().weight.name, projection.rows(), rows);
  }
  return projection.read(projection.describe(config.format({&name, 1}, {}), columns));
}

std::vector<float> import_floats(const Weights& weights, const std::string& name,
                                 std::int64_t count) {
  const auto found = weights.find(name);
  if (found == weights.end()) refuse("{} is missing", name);
  const TensorView& tensor = found->second;
  if (!is_float(tensor.dtype) || tensor.shape != Shape{count} || tensor.device != Device::cpu() ||
      tensor.data == nullptr) {
    refuse("{} is {} of shape {} on {}: expected {} floats in host memory", name,
           to_string(tensor.dtype), to_string(tensor.shape), to_string(tensor.device), count);
  }
  check_finite(name, tensor, tensor.dtype);
  std::vector<float> values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = read_float(tensor.data, tensor.dtype, i);
  return values;
}

StoredProjection import_projection(const Weights& weights, std::string_view name,
                                   const LoadOptions& options) {
  const Projection projection =
      find_projection(weights, {.modules = {std::string(name)}}, Config(), options.experts);
  const Module& module = projection.module();
  const DeclaredFormat declared = Config().format({}, options);
  const MatrixSpec spec = projection.describe(declared, mlx::solve_columns(module, declared));
  check_quantized(options, static_cast<bool>(module.scales), module.weight);
  return projection.read(spec);
}

}  // namespace switchglu
