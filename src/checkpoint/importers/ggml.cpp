// ggml's blocks, as the tensor `MODULE.TYPE` of [rows, the bytes of a row's blocks].

#include "checkpoint/importers/ggml.h"

#include <algorithm>

#include "checkpoint/importers/ggml_blocks.h"
#include "checkpoint/importers/importers.h"
#include "core/refuse.h"
#include "formats/stored_layer.h"

namespace switchglu::ggml {
namespace {

static_assert(Readers::kSize == kTypes.size());

template <void (*kWrite)(const Byte*, Byte*)>
void write_each(const std::byte* blocks, int block_bytes, std::int64_t count, std::byte* to,
                std::int64_t bytes) {
  for (std::int64_t i = 0; i < count; ++i, blocks += block_bytes, to += bytes)
    kWrite(reinterpret_cast<const Byte*>(blocks), reinterpret_cast<Byte*>(to));
}

}  // namespace

Converter::Converter(std::string_view type_name) {
  const auto* const found = std::ranges::find(kTypes, type_name, &Type::name);
  type_ = *found;
  visit_type(Readers{}, found - kTypes.begin(), [&]<class Reader>(Reader) {
    format_ = Reader::format();
    writers_ = {write_each<Reader::codes>, write_each<Reader::scales>};
    if constexpr (requires { Reader::offsets; }) writers_[2] = write_each<Reader::offsets>;
  });
  std::ranges::transform(parts_of({format_, 1, 1, type_.weights}), bytes_.begin(),
                         &StoredPart::row_bytes);
}

void Converter::write(std::size_t part, const std::byte* blocks, std::int64_t count,
                      std::byte* to) const {
  if (bytes_[part] > 0) writers_[part](blocks, type_.bytes, count, to, bytes_[part]);
}

}  // namespace switchglu::ggml

namespace switchglu::importers {

std::string_view ggml_suffix(const Source& source) {
  const auto* const type = std::ranges::find_if(ggml::kTypes, [&](const ggml::Type& each) {
    return source.weights.contains(join_name(source.name, each.name));
  });
  return type == ggml::kTypes.end() ? "" : type->name;
}

Module from_ggml(const Source& source) {
  const ggml::Converter converter(ggml_suffix(source));
  const ggml::Type& type = converter.type();
  source.allow_only("a ggml", {type.name});
  const Part blocks = require(source.find(type.name), {DType::kUInt8}, 2);
  if (blocks->device != Device::cpu())
    refuse("{} is on a GPU: ggml's blocks are read on the host", blocks.name);
  const std::int64_t row_bytes = blocks->shape[1];
  if (row_bytes % type.bytes != 0)
    refuse("{} has rows of {} bytes: expected whole blocks of {}", blocks.name, row_bytes,
           type.bytes);

  const Rows rows = source.wanted_rows(blocks, blocks->shape[0]);
  const std::int64_t row_blocks = row_bytes / type.bytes;
  const MatrixSpec spec{converter.format(), 1, rows.count, row_blocks * type.weights};
  const auto part = [&](std::size_t index, DType dtype) -> Part {
    const std::int64_t bytes = parts_of(spec)[index].row_bytes;
    if (bytes == 0) return {};
    return {blocks.name,
            TensorView{nullptr, dtype, {rows.count, bytes / static_cast<int>(size_of(dtype))}},
            [=, all = bytes_of(blocks)](std::int64_t /*matrix*/, std::byte* to) {
              for (std::int64_t row = 0; row < rows.count; ++row) {
                converter.write(index, all + (rows.first + row * rows.step) * row_bytes, row_blocks,
                                to + row * bytes);
              }
            }};
  };
  return {.weight = part(0, DType::kUInt32),
          .scales = part(1, spec.format.scale_storage()),
          .offsets = part(2, spec.format.offset_type),
          .bias = source.find("bias"),
          .format = spec.format,
          .columns = spec.columns};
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
                .scales = codec.has_super_blocks()
                              ? require(source.find(scales), kWords, 2)
                              : require(source.find(scales), {spec.format.scale_type}, 2),
                .bias = source.find("bias"),
                .format = spec.format,
                .columns = spec.columns};
  check_shape(module.scales, {spec.rows, spec.scale_elements()}, weight);
  return module;
}

}  // namespace switchglu::importers
