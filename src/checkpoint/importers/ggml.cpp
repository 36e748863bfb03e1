// ggml's blocks, as the tensor `MODULE.TYPE` of [rows, the bytes of a row's blocks].

#include "checkpoint/importers/ggml.h"

#include <algorithm>

#include "checkpoint/importers/ggml_blocks.h"
#include "checkpoint/importers/importers.h"
#include "core/refuse.h"

namespace switchglu::importers {
namespace {

using ggml::Byte;

static_assert(ggml::Readers::kSize == ggml::kTypes.size());

template <class Reader>
Module import_blocks(const Source& source, const ggml::Type& type, const Part& blocks) {
  const Format format = Reader::format();
  const Rows rows = source.wanted_rows(blocks, blocks->shape[0]);
  const std::int64_t row_bytes = blocks->shape[1];
  const std::int64_t row_blocks = row_bytes / type.bytes;
  /// Returns a part to which `write(block, to)` adds so many `bytes` for each block.
  const auto part = [&](DType dtype, std::int64_t bytes, auto write) -> Part {
    const Shape shape{rows.count, row_blocks * bytes / static_cast<int>(size_of(dtype))};
    return {blocks.name, TensorView{nullptr, dtype, shape},
            [=, all = static_cast<const Byte*>(blocks->data), step = type.bytes](
                std::int64_t /*index*/, std::byte* to) {
              for (std::int64_t row = 0; row < rows.count; ++row) {
                const Byte* block = all + (rows.first + row * rows.step) * row_bytes;
                for (std::int64_t i = 0; i < row_blocks; ++i, block += step, to += bytes)
                  write(block, reinterpret_cast<Byte*>(to));
              }
            }};
  };

  Module module{.weight = {},
                .bias = source.find("bias"),
                .format = format,
                .columns = row_blocks * type.weights};
  module.weight = part(DType::kUInt32, type.weights * format.info().bits / 8,
                       [](const Byte* block, Byte* to) { Reader::codes(block, to); });
  const int groups = type.weights / format.group_size;
  module.scales = part(format.scale_storage(), groups * static_cast<int>(format.scale_bytes()),
                       [](const Byte* block, Byte* to) { Reader::scales(block, to); });
  if constexpr (requires { Reader::offsets; }) {
    module.offsets = part(format.offset_type, groups * static_cast<int>(format.offset_bytes()),
                          [](const Byte* block, Byte* to) { Reader::offsets(block, to); });
  }
  return module;
}

}  // namespace

std::string_view ggml_suffix(const Source& source) {
  const auto type = std::ranges::find_if(ggml::kTypes, [&](const ggml::Type& each) {
    return source.weights.contains(join_name(source.name, each.name));
  });
  return type == ggml::kTypes.end() ? "" : type->name;
}

Module from_ggml(const Source& source) {
  const auto type = std::ranges::find(ggml::kTypes, ggml_suffix(source), &ggml::Type::name);
  source.allow_only("a ggml", {type->name});
  const Part blocks = require(source.find(type->name), {DType::kUInt8}, 2);
  if (blocks->device != Device::cpu())
    refuse("{} is on a GPU: ggml's blocks are read on the host", blocks.name);
  if (blocks->shape[1] % type->bytes != 0) {
    refuse("{} has rows of {} bytes: expected whole blocks of {}", blocks.name, blocks->shape[1],
           type->bytes);
  }
  return visit_type(ggml::Readers{}, type - ggml::kTypes.begin(), [&]<class Reader>(Reader) {
    return import_blocks<Reader>(source, *type, blocks);
  });
}

const CodecInfo* named_codec(const Source& source) {
  const auto codec = std::ranges::find_if(codecs(), [&](const CodecInfo& each) {
    return each.names_scales &&
           source.weights.contains(join_name(source.name, each.scales_suffix()));
  });
  return codec == codecs().end() ? nullptr : &*codec;
}

Module from_named_scales(const Source& source) {
  const CodecInfo& codec = *named_codec(source);
  const std::string scales = codec.scales_suffix();
  source.allow_only("a ggml", {"weight", scales});
  const Part weight = require(source.find("weight"), kWords, 2);
  const MatrixSpec spec{make_format(codec.mode, 0, 0, DType::kFloat16), 1, weight->shape[0],
                        weight->shape[1] * kWordBits / codec.bits};
  if (spec.groups() * spec.format.group_size * codec.bits != weight->shape[1] * kWordBits) {
    refuse("{} has shape {}: expected rows of whole groups of {} in {}", weight.name,
           to_string(weight->shape), spec.format.group_size, codec.mode);
  }
  Module module{.weight = weight,
                .scales = require(source.find(scales), {spec.format.scale_storage()}, 2),
                .bias = source.find("bias"),
                .format = spec.format,
                .columns = spec.columns};
  check_shape(module.scales, {spec.rows, spec.scale_elements()}, weight);
  return module;
}

}  // namespace switchglu::importers
