#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <memory>

#include "bindings.h"
#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/import.h"
#include "checkpoint/ngram_table.h"
#include "checkpoint/plain.h"
#include "checkpoint/shifted_norms.h"
#include "core/refuse.h"
#include "formats/quantizer.h"
#include "nn/experts.h"
#include "ops/backend.h"
#include "ops/rearrange.h"

namespace switchglu::python {
namespace {

using Extents = std::vector<std::int64_t>;

/// Returns a new NumPy array, after `fill(data)`.
template <class Fill>
nb::object filled(const Extents& shape, DType dtype, const Fill& fill) {
  nb::object array = nb::module_::import_("numpy").attr("empty")(shape, to_string(dtype));
  fill(nb::cast<nb::ndarray<>>(array).data());
  return array;
}

void widen(const void* values, DType dtype, std::int64_t count, float* to) {
  for (std::int64_t i = 0; i < count; ++i) to[i] = read_float(values, dtype, i);
}

nb::object dequantized(const StoredProjection& stored, const Extents& shape) {
  const StoredProjection projection = stored.spec.is_permuted() ? in_float32(stored) : stored;
  const MatrixSpec& spec = projection.spec;
  const CodecInfo& codec = spec.format.info();
  const std::int64_t count = spec.rows * spec.columns;
  return filled(shape, DType::kFloat32, [&](void* data) {
    auto* to = static_cast<float*>(data);
    for (std::int64_t expert = 0; expert < spec.experts; ++expert) {
      const OwnedMatrix matrix = projection.read(expert);
      if (codec.code_type && !codec.is_scaled()) {
        widen(matrix.codes, *codec.code_type, count, to);
      } else {
        backend_for(Device::cpu())
            .run(Dequantize{spec.format, matrix.view(), count / Dequantize::kVector, to}, {});
      }
      to += count;
    }
  });
}

Extents shape_of(const TensorView& tensor) { return {tensor.shape.begin(), tensor.shape.end()}; }
Extents shape_of(const PlainMatrix& matrix) {
  const MatrixSpec& spec = matrix.spec;
  return matrix.is_stacked ? Extents{spec.experts, spec.rows, spec.columns}
                           : Extents{spec.rows, spec.columns};
}

DType dtype_of(const TensorView& tensor) { return tensor.dtype; }
/// Scales have the model's type, where a format leaves the choice.
DType dtype_of(const PlainMatrix& matrix) {
  const Format& format = matrix.spec.format;
  return format.info().scale_types.size() > 1 ? format.scale_type : DType::kBFloat16;
}

nb::object values_of(std::string_view name, const TensorView& tensor) {
  if (tensor.dtype == DType::kE4M3 || tensor.dtype == DType::kE8M0) {
    refuse("{} is {}, but has no scales that are known", name, to_string(tensor.dtype));
  }
  if (!is_float(tensor.dtype)) {
    return filled(shape_of(tensor), tensor.dtype,
                  [&](void* data) { std::memcpy(data, tensor.data, tensor.bytes()); });
  }
  return filled(shape_of(tensor), DType::kFloat32, [&](void* data) {
    widen(tensor.data, tensor.dtype, tensor.shape.elements(), static_cast<float*>(data));
  });
}
nb::object values_of(std::string_view /*name*/, const PlainMatrix& matrix) {
  return dequantized(matrix.projection.read(matrix.spec), shape_of(matrix));
}

class OpenCheckpoint {
 public:
  explicit OpenCheckpoint(const nb::bytes& path) : checkpoint_(to_path(path)) {}

  [[nodiscard]] const Checkpoint& get() const { return checkpoint_; }

  nb::dict tensors() {
    nb::dict result;
    for (const auto& [name, entry] : plain()) {
      result[nb::cast(name)] = std::visit(
          [](const auto& tensor) {
            return nb::make_tuple(to_string(dtype_of(tensor)),
                                  nb::tuple(nb::cast(shape_of(tensor))));
          },
          entry);
    }
    return result;
  }

  nb::any read(std::string_view name) {
    const auto found = plain().find(name);
    if (found == plain().end()) refuse("{} is missing", name);
    return nb::borrow<nb::any>(
        std::visit([&](const auto& tensor) { return values_of(name, tensor); }, found->second));
  }

  [[nodiscard]] nb::dict read_expert(std::string_view prefix, int index) const {
    const StoredBank expert =
        import_glu(checkpoint_, prefix, {.experts = {{index, index + 1L}}}).banks.front();
    nb::dict result;
    for (const auto& [name, stored] : {std::pair{"gate_proj", &expert.gate},
                                       {"up_proj", &expert.up},
                                       {"down_proj", &expert.down}}) {
      const MatrixSpec& spec = stored->spec;
      result[join_name(name, "weight").c_str()] = dequantized(*stored, {spec.rows, spec.columns});
      if (!spec.has_bias) continue;
      const OwnedMatrix matrix = stored->read(0);
      result[join_name(name, "bias").c_str()] =
          values_of(name, TensorView{matrix.bias, matrix.bias_type, {spec.rows}});
    }
    return result;
  }

 private:
  const PlainTensors& plain() {
    if (!plain_) plain_ = plain_tensors(checkpoint_);
    return *plain_;
  }

  Checkpoint checkpoint_;
  std::optional<PlainTensors> plain_;
};

using RowIndices = nb::ndarray<const std::int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

nb::any gather_rows(const MappedTable& table, const RowIndices& indices) {
  const std::span wanted(indices.data(), indices.size());
  return nb::borrow<nb::any>(
      filled({std::ssize(wanted), table.columns()}, DType::kFloat32, [&](void* data) {
        const nb::gil_scoped_release unlocked;
        table.gather(wanted, DType::kFloat32, data);
      }));
}

nb::dict describe(const MatrixSpec& spec) {
  nb::dict fields;
  fields["format"] = to_string(spec.format) + (spec.is_permuted() ? ", act-order" : "");
  fields["mode"] = spec.format.info().mode;
  fields["bits"] = spec.format.info().bits;
  fields["group_size"] = spec.format.group_size;
  fields["bias"] = spec.has_bias;
  return fields;
}

nb::dict describe(const GluSpec& bank) {
  nb::dict fields;
  fields["num_experts"] = bank.experts();
  if (bank.has_gate()) fields["gate"] = describe(bank.gate);
  fields["up"] = describe(bank.up);
  fields["down"] = describe(bank.down);
  return fields;
}

std::int64_t count_experts(const ExpertsSpec& layer) {
  std::int64_t count = 0;
  for (const GluSpec& bank : layer.banks) count += bank.experts();
  return count;
}

/// The fields up, down and any gate are those of the largest bank.
nb::dict describe(const ExpertsSpec& layer) {
  const GluSpec& largest = layer.banks.front();
  std::int64_t bytes = 0;
  nb::list others;
  for (const GluSpec& bank : layer.banks) {
    bytes += bank.experts() * bank.expert_bytes();
    if (&bank != &largest) others.append(describe(bank));
  }
  nb::dict fields = describe(largest);
  fields["num_experts"] = count_experts(layer);
  fields["hidden_size"] = largest.hidden_size();
  fields["intermediate_size"] = largest.intermediate_size();
  fields["activation"] = to_string(largest.activation.kind);
  fields["weight_bytes"] = bytes;
  if (!others.empty()) fields["other_experts"] = others;
  return fields;
}

nb::dict plan_call(const ExpertsSpec& layer, std::int64_t tokens, int top_k, std::string_view dtype,
                   std::string_view device) {
  std::vector<PackedMatrix> matrices;  // Planning reads no weights.
  for (const GluSpec& bank : layer.banks) {
    for (const MatrixSpec& spec : bank.matrices()) matrices.push_back({spec});
  }
  const nn::Experts experts(matrices, nullptr, layer.banks.front().activation,
                            Device::parse(device));
  const Options options = Options::from_environment();
  const CallPlan plan =
      experts.plan({tokens, top_k, parse_dtype("dtype", dtype)}, {.options = options});
  return to_dict(experts.explain(plan, tokens, options));
}

/// Opens it to be read from end to end.
NgramTable open_ngram_table(const OpenCheckpoint& checkpoint, const std::string& name) {
  const ModelSpec model(checkpoint.get().config());
  for (const LayerSpec& layer : model.layers) {
    if (layer.ngrams)
      return {checkpoint.get(), name, *layer.ngrams, MappedTable::Access::kSequential};
  }
  refuse("{} has no place in a model without ple_layer_ids", name);
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  nb::class_<ExpertsSpec>(module, "ExpertsSpec")
      .def_prop_ro("num_experts", count_experts)
      .def("describe", [](const ExpertsSpec& layer) { return describe(layer); })
      .def("plan", plan_call);

  nb::class_<MappedTable>(module, "MappedTable")
      .def_prop_ro("rows", &MappedTable::rows)
      .def_prop_ro("columns", &MappedTable::columns)
      .def("gather", gather_rows);
  nb::class_<NgramTable>(module, "NgramTable").def_prop_ro("table", &NgramTable::table);

  module.def("is_gguf", [](const nb::bytes& path) { return gguf::is_gguf(to_path(path)); });
  module.def("gguf_config",
             [](const nb::bytes& path) { return gguf::write_config(gguf::Files(to_path(path))); });
  module.def("gguf_tokenizer",
             [](const nb::bytes& path) { return gguf::read_tokenizer(to_path(path)); });

  using Self = const OpenCheckpoint&;
  nb::class_<OpenCheckpoint>(module, "Checkpoint")
      .def(nb::init<const nb::bytes&>())
      .def_prop_ro("top_k", [](Self self) { return self.get().config().top_k(); })
      .def_prop_ro("context_length",
                   [](Self self) { return ModelSpec(self.get().config()).context_length; })
      .def("layers", [](Self self) { return list_layers(self.get()); })
      .def("spec",
           [](Self self, std::string_view prefix) {
             return ExpertsSpec{import_glu(self.get(), prefix, {}).specs()};
           })
      .def("spec",
           [](Self self, std::string_view prefix, const LoadOptions& options) {
             return ExpertsSpec{import_glu(self.get(), prefix, options).specs()};
           })
      .def("tensors", &OpenCheckpoint::tensors)
      .def("has_shifted_norms", [](Self self) { return has_shifted_norms(self.get()); })
      .def("table",
           [](Self self, const std::string& name, int columns) {
             return MappedTable(self.get(), name, columns, MappedTable::Access::kRandom);
           })
      .def("ngram_table", open_ngram_table)
      .def("read",
           [](OpenCheckpoint& self, std::string_view name) {
             return self.get().read_consistently([&] { return self.read(name); });
           })
      .def("read_expert",
           [](Self self, std::string_view prefix, int index) {
             return self.get().read_consistently([&] { return self.read_expert(prefix, index); });
           })
      .def("check_unchanged", [](Self self) { self.get().check_unchanged(); })
      .def("release", [](Self self) { self.get().release(); });
}

}  // namespace switchglu::python
