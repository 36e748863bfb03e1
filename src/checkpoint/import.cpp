#include "checkpoint/import.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <utility>

#include "checkpoint/importers/importers.h"
#include "checkpoint/projection.h"
#include "core/refuse.h"
#include "ops/backend.h"
#include "ops/scale_range.h"

namespace switchglu {
namespace {

Module import_module(const Weights& weights, const Scheme& scheme, const std::string& name) {
  return importers::import_module({weights, scheme, name});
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

/// Experts of one format, whose shapes and types are sound, and whose values are not yet read.
class Bank {
 public:
  Bank(std::array<Projection, 3> projections, std::vector<std::int32_t> ids,
       const std::array<DeclaredFormat, 3>& declared)
      : gate_(std::move(projections[0])),
        up_(std::move(projections[1])),
        down_(std::move(projections[2])),
        ids_(std::move(ids)) {
    check_match(up_, "experts", up_.stored_experts(), gate_.stored_experts());
    check_match(down_, "experts", down_.stored_experts(), gate_.stored_experts());
    check_match(up_, "rows", up_.rows(), gate_.rows());
    // A packed row does not tell its length, but each projection's inputs are another's outputs.
    spec_.gate = gate_.describe(declared[0], outputs_of(down_));
    spec_.up = up_.describe(declared[1], outputs_of(down_));
    spec_.down = down_.describe(declared[2], outputs_of(gate_));
    if (spec_.gate.is_permuted() || spec_.up.is_permuted()) {
      const bool is_same =
          gate_.column_order(spec_.hidden_size()) == up_.column_order(spec_.hidden_size());
      spec_.gate.column_order = ColumnOrder::kPermuted;
      spec_.up.column_order = is_same ? ColumnOrder::kLikeGate : ColumnOrder::kPermuted;
    }
    if (ids_.empty()) {
      ids_.resize(spec_.experts());
      std::iota(ids_.begin(), ids_.end(), 0);
    }
  }

  [[nodiscard]] const Part& weight() const { return gate_.module().weight; }
  [[nodiscard]] bool is_quantized() const {
    return gate_.module().scales || up_.module().scales || down_.module().scales;
  }

  void check_shapes_like(const Bank& first) const {
    first.check_match(gate_, "rows", spec_.intermediate_size(), first.spec_.intermediate_size());
    first.check_match(gate_, "columns", spec_.hidden_size(), first.spec_.hidden_size());
  }

  void check_has_biases() const {
    for (const Projection* projection : {&gate_, &up_, &down_}) {
      const Part& bias = projection->module().bias;
      if (!bias) refuse("{} is missing, though the family's experts have biases", bias.name);
    }
  }

  [[nodiscard]] StoredBank read() const {
    return {gate_.read(spec_.gate), up_.read(spec_.up), down_.read(spec_.down), ids_};
  }

 private:
  static Columns outputs_of(const Projection& projection) {
    return {projection.rows(), "the rows of " + projection.module().weight.name};
  }

  void check_match(const Projection& projection, std::string_view what, std::int64_t count,
                   std::int64_t gate_count) const {
    if (count == gate_count) return;
    refuse("{} has {} {}: expected {}, like {}", projection.module().weight.name, count, what,
           gate_count, weight().name);
  }

  Projection gate_, up_, down_;
  std::vector<std::int32_t> ids_;
  GluSpec spec_;
};

StoredGlu layer_of(const std::vector<Bank>& banks, const Activation& activation,
                   const Config& config, const LoadOptions& options) {
  StoredGlu layer{{}, activation};
  check_quantized(options, std::ranges::any_of(banks, &Bank::is_quantized), banks.front().weight());
  for (const Bank& bank : banks) {
    bank.check_shapes_like(banks.front());
    if (config.has_bias(config.family().tensors.experts + ".down_proj")) bank.check_has_biases();
    layer.banks.push_back(bank.read());
  }
  std::ranges::stable_sort(layer.banks, std::greater(),
                           [](const StoredBank& bank) { return bank.ids.size(); });
  return layer;
}

Bank stacked_bank(const std::array<Module, 3>& stacks,
                  const std::array<DeclaredFormat, 3>& declared,
                  const std::optional<ExpertRange>& wanted) {
  return {
      {Projection(stacks[0], wanted), Projection(stacks[1], wanted), Projection(stacks[2], wanted)},
      {},
      declared};
}

/// Returns what is declared of gate, up and down of the module or expert number `index`.
std::array<DeclaredFormat, 3> declared_formats(const LayerNames& names, std::size_t index,
                                               const Config& config, const LoadOptions& options) {
  std::array<DeclaredFormat, 3> declared;
  std::ranges::transform(names, declared.begin(), [&](const ProjectionNames& projection) {
    return config.format(std::array{projection.modules[index], projection.alias}, options);
  });
  return declared;
}

bool has_fused_gate_up(const LayerNames& names, std::size_t index) {
  return !names[0].is_absent && names[0].modules[index] == names[1].modules[index];
}

std::array<Module, 3> import_modules(const Weights& weights, const Config& config,
                                     const Scheme& scheme, const LayerNames& names,
                                     std::size_t index) {
  const auto source = [&](int projection) {
    return importers::Source{weights, scheme, names[projection].modules[index]};
  };
  const auto gate_or_up = [&](int half) {
    const importers::Source own = source(half);
    if (!has_fused_gate_up(names, index)) return import_module(own);
    const bool has_bias = static_cast<bool>(own.find("bias"));
    return import_half(own, {half, config.is_interleaved(own.name, has_bias)});
  };
  return {gate_or_up(0), gate_or_up(1), import_module(source(2))};
}

/// Sorts experts that have a module each into banks, in the order of their first experts.
std::vector<Bank> unstacked_banks(const Weights& weights, const LayerNames& names,
                                  const Config& config, const LoadOptions& options) {
  struct Members {
    std::string key;
    std::array<std::vector<Module>, 3> modules = {};
    std::vector<std::int32_t> ids = {};
  };
  const Scheme scheme = config.scheme();
  const auto [first, end] = choose_experts(options.experts, std::ssize(names[0].modules),
                                           "the layer of " + names[0].modules.front());
  std::vector<Members> all;
  for (std::int64_t expert = first; expert < end; ++expert) {
    std::array<Module, 3> modules = import_modules(weights, config, scheme, names, expert);
    const std::string key =
        format_key(modules[0]) + format_key(modules[1]) + format_key(modules[2]);
    auto members = std::ranges::find(all, key, &Members::key);
    if (members == all.end()) members = all.insert(members, {key});
    for (std::size_t i = 0; i < modules.size(); ++i)
      members->modules[i].push_back(std::move(modules[i]));
    members->ids.push_back(static_cast<std::int32_t>(expert - first));
  }

  std::vector<Bank> banks;
  banks.reserve(all.size());
  for (auto& [key, modules, ids] : all) {
    banks.emplace_back(
        std::array{Projection(std::move(modules[0])), Projection(std::move(modules[1])),
                   Projection(std::move(modules[2]))},
        ids, declared_formats(names, first + ids.front(), config, options));
  }
  return banks;
}

/// Imports stacks whole where they are in MLX's layout, and otherwise an expert at a time.
std::vector<Bank> stacked_banks(const Weights& weights, const LayerNames& names,
                                const Config& config, const LoadOptions& options) {
  const Scheme scheme = config.scheme();
  const auto stack = [&](const ProjectionNames& projection) {
    return importers::Source{weights, scheme, projection.modules.front()};
  };
  if (!has_fused_gate_up(names, 0) &&
      std::ranges::all_of(names, importers::has_mlx_layout, stack)) {
    return {stacked_bank(import_modules(weights, config, scheme, names, 0),
                         declared_formats(names, 0, config, options), options.experts)};
  }
  const std::int64_t count = count_stacked(stack(names[0]));
  choose_experts(options.experts, count, names[0].modules.front());
  Weights views;
  LayerNames experts;
  std::ranges::transform(names, experts.begin(), [&](const ProjectionNames& projection) {
    return ProjectionNames{unstack(stack(projection), count, views), false,
                           projection.modules.front(), projection.is_absent};
  });
  return unstacked_banks(views, experts, config, options);
}

/// Without this a layer that lost its last experts would load, and give zeros for their ids.
void check_none_lost(const Config& config, const ProjectionNames& names) {
  if (names.is_stacked) return;
  const int stated = config.experts().value_or(0);
  if (std::ssize(names.modules) < stated) {
    refuse("the experts end at {}, but config.json says that there are {}", names.modules.back(),
           stated);
  }
}

}  // namespace

std::vector<std::string> list_layers(const Checkpoint& checkpoint) {
  checkpoint.config().check_scheme();
  std::vector<std::string> prefixes = layer_prefixes(checkpoint.catalog());
  if (!checkpoint.config().is_gguf()) return prefixes;
  std::erase_if(prefixes, [](const std::string& prefix) { return prefix.starts_with("mtp."); });
  for (std::string& prefix : prefixes) {
    const std::size_t number = prefix.find_first_of("0123456789");
    if (number == std::string::npos) continue;
    prefix = "blk." + prefix.substr(number, prefix.find('.', number) - number);
  }
  return prefixes;
}

StoredGlu import_glu(const Weights& weights, std::string_view prefix, const LoadOptions& options) {
  return import_glu(Checkpoint(weights, Config()), prefix, options);
}

StoredGlu import_glu(const Weights& weights, const LayerNames& names, const Config& config,
                     const LoadOptions& options) {
  const Activation activation =
      config.activation(options, config.metadata(), names[0].modules.front());
  const auto banks = names[0].is_stacked ? stacked_banks : unstacked_banks;
  return layer_of(
      banks(weights, activation.has_gate() ? names : without_gate(names, weights), config, options),
      activation, config, options);
}

StoredGlu import_glu(const Checkpoint& checkpoint, std::string_view name,
                     const LoadOptions& options) {
  const std::string prefix = checkpoint.module_of(name, false);
  const Config config = checkpoint.config().with(options);
  config.check_scheme();
  if (const auto fused = find_fused(checkpoint.catalog(), prefix)) {
    checkpoint.check_readable(fused->owner);
    const std::string& first = fused->gate_up.weight;
    const Activation activation = config.activation(options, config.metadata(), first);
    if (fused->has_gate && !activation.has_gate()) refuse_gate(first);
    if (!fused->has_gate && activation.has_gate()) {
      refuse("{} has no gate beside it, but the activation is {}: expected relu2", first,
             to_string(activation.kind));
    }
    const DeclaredFormat declared = Config().format({}, options);
    return layer_of(
        {stacked_bank(importers::from_fused_gate_up(checkpoint.tensors(), *fused, config),
                      {declared, declared, declared}, options.experts)},
        activation, config, options);
  }
  const LayerNames names = find_layer(checkpoint.catalog(), prefix);
  checkpoint.check_readable(owner_of(names));
  check_none_lost(config, names.front());
  return import_glu(checkpoint.tensors(), names, config, options);
}

StoredProjection import_matrix(const Weights& weights, const Config& config,
                               const std::string& name, std::int64_t rows, const Columns& columns) {
  const Projection projection({import_module(weights, config.scheme(), name)});
  if (projection.rows() != rows) {
    refuse("{} has {} rows: expected {}", projection.module().weight.name, projection.rows(), rows);
  }
  return projection.read(projection.describe(config.format({&name, 1}, {}), columns));
}

std::vector<float> import_floats(const Weights& weights, const std::string& name,
                                 std::int64_t count, std::initializer_list<Shape> shapes) {
  const auto found = weights.find(name);
  if (found == weights.end()) refuse("{} is missing", name);
  const TensorView& tensor = found->second;
  const bool is_list = shapes.size() == 0;
  const bool fits =
      is_list ? tensor.shape == Shape{count} : std::ranges::count(shapes, tensor.shape) > 0;
  if (!is_float(tensor.dtype) || !fits || tensor.data == nullptr) {
    refuse("{} is {} of shape {}: expected {} floats", name, to_string(tensor.dtype),
           to_string(tensor.shape), is_list ? std::to_string(count) : to_string(*shapes.begin()));
  }
  check_finite(name, tensor, tensor.dtype);
  const std::vector<std::byte> bytes = importers::host_bytes({name, tensor});
  std::vector<float> values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = read_float(bytes.data(), tensor.dtype, i);
  return values;
}

StoredProjection import_projection(const Weights& weights, std::string_view name,
                                   const LoadOptions& options) {
  const Projection projection(import_module(weights, Scheme(), std::string(name)), options.experts);
  const Module& module = projection.module();
  const DeclaredFormat declared = Config().format({}, options);
  const MatrixSpec spec = projection.describe(declared, importers::solve_columns(module, declared));
  check_quantized(options, static_cast<bool>(module.scales), module.weight);
  return projection.read(spec);
}

}  // namespace switchglu
