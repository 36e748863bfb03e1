#include "checkpoint/export.h"

#include <string>

#include "checkpoint/names.h"
#include "formats/codecs/fp8.h"
#include "ops/backend.h"
#include "ops/rearrange.h"

namespace switchglu {
namespace {

class Exporter {
 public:
  explicit Exporter(Device device) : device_(device) {}

  OwnedWeights weights;

  /// `is_stacked` says whether the tensors have a dimension for the experts.
  void add_projection(const std::string& name, const StoredProjection& projection,
                      bool is_stacked) {
    const MatrixSpec& spec = projection.spec;
    const Format& format = spec.format;
    const CodecInfo& codec = format.info();
    // The type of fp8's codes tells it from affine.
    const bool has_typed_codes = !codec.is_scaled() || codec.mode == Fp8::kMode;
    const DType code_type =
        has_typed_codes ? codec.code_type.value_or(DType::kUInt32) : DType::kUInt32;
    const auto columns = spec.row_bytes() / static_cast<std::int64_t>(size_of(code_type));

    for (std::int64_t expert = 0; expert < spec.experts; ++expert) {
      const OwnedMatrix matrix = projection.read(expert);
      const auto copy = [&](std::string_view suffix, DType dtype, const Shape& each,
                            const void* from, Device source) {
        Shape shape = is_stacked ? Shape{spec.experts} : Shape{};
        for (const std::int64_t extent : each) shape.push_back(extent);
        write(join_name(name, suffix), dtype, shape, expert, {from, dtype, each, source});
      };
      const Shape groups{spec.rows, spec.groups()};
      copy("weight", code_type, {spec.rows, columns}, matrix.codes, matrix.device);
      if (codec.is_scaled()) {
        copy(codec.scales_suffix(), format.scale_storage(), {spec.rows, spec.scale_elements()},
             matrix.scales, matrix.device);
      }
      if (codec.has_offsets) {
        copy(codec.has_zero_points ? "zero_points" : "biases", format.offset_type, groups,
             matrix.offsets, matrix.device);
      }
      if (spec.has_bias) copy("bias", matrix.bias_type, {spec.rows}, matrix.bias, matrix.device);
      if (codec.has_global_scale)
        copy("global_factor", DType::kFloat32, {}, &matrix.global_scale, {});
      if (spec.is_permuted()) {
        copy("column_order", DType::kInt32, {spec.columns}, projection.order_of(expert).data(), {});
      }
    }
  }

  void add_bank(std::string_view prefix, const StoredBank& bank, const Activation& activation,
                bool is_stacked) {
    if (activation.has_gate())
      add_projection(join_name(prefix, "gate_proj"), bank.gate, is_stacked);
    add_projection(join_name(prefix, "up_proj"), bank.up, is_stacked);
    add_projection(join_name(prefix, "down_proj"), bank.down, is_stacked);
  }

  void add_layer(std::string_view prefix, const StoredGlu& layer) {
    if (layer.banks.size() == 1) {
      add_bank(prefix, layer.banks.front(), layer.activation, true);
      return;
    }
    for (const StoredBank& bank : layer.banks) {
      for (std::int64_t i = 0; i < std::ssize(bank.ids); ++i) {
        add_bank(join_name(prefix, std::to_string(bank.ids[i])),
                 {take_experts(bank.gate, i, 1),
                  take_experts(bank.up, i, 1),
                  take_experts(bank.down, i, 1),
                  {}},
                 layer.activation, false);
      }
    }
  }

  /// Writes slice number `index` of the tensor `name`, which the first call for it allocates.
  void write(const std::string& name, DType dtype, const Shape& shape, std::int64_t index,
             const TensorView& slice) {
    std::byte*& data = memory_[name];
    if (data == nullptr) {
      TensorView view{nullptr, dtype, shape, device_};
      view.data = data = static_cast<std::byte*>(
          weights.memory.emplace_back(allocate(device_, view.bytes())).get());
      weights.tensors.emplace(name, view);
    }
    if (device_ == Device::cpu()) {
      backend_for(slice.device).download(data + index * slice.bytes(), slice.data, slice.bytes());
    } else if (slice.device != Device::cpu() && slice.device != device_) {
      // A GPU may have no access to another's temporary memory.
      const auto bytes =
          download<std::byte>(slice.device, slice.data, static_cast<std::int64_t>(slice.bytes()));
      backend_for(device_).upload(data + index * slice.bytes(), bytes.data(), bytes.size());
    } else {
      backend_for(device_).upload(data + index * slice.bytes(), slice.data, slice.bytes());
    }
  }

 private:
  Device device_;
  std::map<std::string, std::byte*> memory_;
};

}  // namespace

OwnedWeights export_glu(const StoredGlu& layer, Device device) {
  Exporter exporter(device);
  exporter.add_layer("", layer);
  return exporter.weights;
}

OwnedWeights export_block(const StoredBlock& block, Device device) {
  Exporter exporter(device);
  exporter.add_layer("switch_mlp", block.experts);
  exporter.add_projection("gate", block.router, false);
  if (const std::vector<float>& bias = block.selection_bias; !bias.empty()) {
    const TensorView view{bias.data(), DType::kFloat32, {std::ssize(bias)}};
    exporter.write(join_name("gate", kSelectionBias), view.dtype, view.shape, 0, view);
  }
  if (block.shared)
    exporter.add_bank("shared_expert", block.shared->banks.front(), block.shared->activation,
                      false);
  if (block.shared_gate) exporter.add_projection("shared_expert_gate", *block.shared_gate, false);
  return exporter.weights;
}

}  // namespace switchglu
