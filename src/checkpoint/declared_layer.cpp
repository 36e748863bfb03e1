// The importers alone know what they accept. So this file makes the tensors that a quantizer would
// write for one expert, with shapes and types but no data, and imports them.

#include "checkpoint/declared_layer.h"

#include <span>

#include "checkpoint/import.h"
#include "checkpoint/importers/importers.h"
#include "checkpoint/projection.h"
#include "core/refuse.h"
#include "formats/codec_list.h"

namespace switchglu {
namespace {

/// Adds the tensors of one matrix.
struct Placeholders {
  Weights& weights;
  std::string module;
  std::int64_t rows, columns;
  DType dtype;  ///< of unquantized weights, and of scales where there is a choice
  std::array<std::int64_t, 2> weight_shape{rows, columns};
  std::vector<std::int32_t> g_idx = {};

  /// Importing reads the values of only `weight_shape` and `g_idx`.
  void add(std::string_view suffix, DType type, const Shape& shape) const {
    static constexpr std::byte kUnread{};
    weights[join_name(module, suffix)] = {&kUnread, type, shape};
  }

  void add(const Format& format) const {
    const CodecInfo& codec = format.info();
    if (!codec.is_scaled()) {
      add("weight", dtype, {rows, columns});
      return;
    }
    const Shape groups{rows, ceil_div(columns, format.group_size)};
    add("weight", DType::kUInt32, {rows, ceil_div(columns * codec.bits, kWordBits)});
    add("scales", format.scale_type, groups);
    if (codec.has_offsets) add("biases", format.offset_type, groups);
  }

  void add(const Scheme::Encoding& encoding, const Scheme& scheme) {
    using enum Scheme::Encoding::Kind;
    const auto [block_rows, block_columns] = encoding.block_shape();
    const std::int64_t block = block_columns == 0 ? columns : block_columns;
    const std::int64_t groups = ceil_div(columns, block);
    const auto words = [&](std::int64_t codes) {
      return ceil_div(codes * encoding.bits.count(kWordBits, encoding.usual_bits), kWordBits);
    };
    // A bad group size is refused first, since the error about the shapes would be less clear.
    if (encoding.kind == kGptqOrAwq || encoding.kind == kIntegers)
      importers::group_size_for(columns, block, {module});

    switch (encoding.kind) {
      case kGptqOrAwq:
        add("qweight", DType::kInt32,
            scheme.packing == Scheme::Packing::kAwq ? Shape{columns, words(rows)}
                                                    : Shape{words(columns), rows});
        add("qzeros", DType::kInt32, {groups, words(rows)});
        add("scales", dtype, {groups, rows});
        if (scheme.needs_g_idx && scheme.packing != Scheme::Packing::kAwq)
          add_g_idx("g_idx", block);
        break;
      case kIntegers:
        add("weight_packed", DType::kInt32, {rows, words(columns)});
        add("weight_scale", dtype, {rows, groups});
        weights[join_name(module, "weight_shape")] = {weight_shape.data(), DType::kInt64, {2}};
        if (scheme.needs_zero_points)
          add("weight_zero_point", DType::kInt32, {words(rows), groups});
        if (scheme.needs_g_idx) add_g_idx("weight_g_idx", block);
        break;
      case kFp8:
        add("weight", DType::kE4M3, {rows, columns});
        add("weight_scale", DType::kFloat32, {ceil_div(rows, block_rows), groups});
        break;
      case kMxfp4: add_fp4(DType::kE8M0, block_columns, Mxfp4::kGroupSizes.front()); break;
      case kNvfp4:
        add_fp4(DType::kE4M3, block_columns, Nvfp4::kGroupSizes.front());
        add("weight_scale_2", DType::kFloat32, {});
        break;
      case kUnknown: encoding.bits.reject("the settings of integers, FP8 or FP4");
    }
  }

  /// The importers read its values. Every order is supported, so the natural one stands for all.
  void add_g_idx(std::string_view part, std::int64_t block) {
    for (std::int64_t i = 0; i < columns; ++i)
      g_idx.push_back(static_cast<std::int32_t>(i / block));
    weights[join_name(module, part)] = {g_idx.data(), DType::kInt32, {columns}};
  }

  void add_fp4(DType scale_type, int group_size, int usual) const {
    add("weight", DType::kUInt8, {rows, ceil_div(columns, 2)});
    add("weight_scale", scale_type,
        {rows, ceil_div(columns, group_size == 0 ? usual : group_size)});
  }
};

void check_size(std::string_view name, std::int64_t size, std::int64_t limit) {
  if (size < 1 || size > limit) refuse("{} is {}: expected 1 to {}", name, size, limit);
}

}  // namespace

std::vector<GluSpec> declared_specs(const LayerShape& shape, DType dtype,
                                    const LoadOptions& options) {
  check_size("num_experts", shape.num_experts, kMaxExperts);
  check_size("hidden_size", shape.hidden_size, kMaxWidth);
  check_size("intermediate_size", shape.intermediate_size, kMaxWidth);
  const auto [first, end] = choose_experts(options.experts, shape.num_experts, "the layer");
  const std::int64_t experts = end - first;
  const Config config = Config().with(options);
  LoadOptions of_one_expert = options;
  of_one_expert.experts.reset();
  const bool has_gate = config.activation(options, {}, {}).has_gate();

  std::vector<GluSpec> specs;
  const auto import_as = [&](const auto&... format) {
    const std::int64_t hidden = shape.hidden_size;
    const std::int64_t intermediate = shape.intermediate_size;
    Weights weights;
    std::array projections{Placeholders{weights, "gate_proj", intermediate, hidden, dtype},
                           Placeholders{weights, "up_proj", intermediate, hidden, dtype},
                           Placeholders{weights, "down_proj", hidden, intermediate, dtype}};
    for (Placeholders& projection : std::span(projections).last(has_gate ? 3 : 2))
      projection.add(format...);
    GluSpec spec =
        import_glu(weights, find_expert(catalog_of(weights), ""), config, of_one_expert).spec(0);
    spec.gate.experts = spec.up.experts = spec.down.experts = experts;
    specs.push_back(spec);
  };

  const Scheme scheme = config.scheme();
  for (const Scheme::Encoding& encoding : scheme.encodings) import_as(encoding, scheme);
  if (!specs.empty()) return specs;
  const auto [mode, group_size, bits] = config.format({}, options);
  import_as(make_format(mode.value_or(bits || group_size ? "affine" : "none"), bits.value_or(0),
                        group_size.value_or(0), dtype));
  return specs;
}

}  // namespace switchglu
