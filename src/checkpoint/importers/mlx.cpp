// MLX's layout, which is the unpacked layout itself. Its tensors do not say their format, so this
// file solves that from their types and shapes. It also checks any importer's format against what
// the caller or config.json declares.

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <set>
#include <vector>

#include "checkpoint/importers/importers.h"
#include "core/refuse.h"
#include "formats/codecs/affine.h"
#include "formats/codecs/fp8.h"
#include "ops/backend.h"

namespace switchglu::importers {

namespace {

/// Refuses rows of `order` that are not permutations.
std::vector<std::int32_t> read_column_order(const Part& order, int rank) {
  require(order, {DType::kInt32}, std::max(rank, 1));
  auto columns = download<std::int32_t>(order->device, order->data, order->shape.elements());
  const std::int64_t length = order->shape[-1];
  for (auto row = columns.begin(); row != columns.end(); row += length) {
    std::vector<std::int32_t> sorted(row, row + length);
    std::ranges::sort(sorted);
    if (!std::ranges::equal(sorted, std::views::iota(std::int64_t{0}, length))) {
      refuse("{} is not a permutation of {} columns", order.name, length);
    }
  }
  return columns;
}

void add_zero_points(Module& module, const Part& points) {
  if (module.offsets) refuse("{} is there beside {}", points.name, module.offsets.name);
  const int rank = std::max(module.weight->shape.rank(), 1);
  require(module.weight, {DType::kUInt32, DType::kInt32}, rank);
  require(module.scales, {DType::kFloat16, DType::kBFloat16}, rank);
  const std::vector<std::byte> values = host_bytes(require(points, {DType::kUInt8}, rank));
  const auto [least, largest] = std::ranges::minmax(values);
  if (static_cast<int>(largest) > 15) {
    refuse("{} holds {}: expected 0 to 15", points.name, static_cast<int>(largest));
  }
  module.offsets = points;
  const std::int64_t columns = module.weight->shape[-1] * kWordBits / 4;
  if (module.columns && *module.columns != columns) {
    refuse("{} has {} columns, but its order has {}", module.weight.name, columns, *module.columns);
  }
  module.columns = columns;
  const std::int64_t group_size = ceil_div(columns, module.scales->shape[-1]);
  module.format = with_zero_points(
      format_for(module.weight, Affine<4>::kMode, 4, group_size, module.scales->dtype),
      least == largest && static_cast<int>(least) == kSymmetricZeroPoint);
}

using Formats = std::vector<Format>;

int bits_of(const Format& format) { return format.info().bits; }
int group_size_of(const Format& format) { return format.group_size; }
std::string_view mode_of(const Format& format) { return format.info().mode; }

/// Returns every choice that the codecs allow, but for the offsets' type, zero points or
/// ggml's own formats.
Formats all_formats() {
  Formats formats;
  for (const CodecInfo& codec : codecs()) {
    if (codec.has_zero_points || codec.names_scales) continue;
    if (!codec.is_scaled()) formats.push_back({.codec = codec.index});
    for (const int group_size : codec.group_sizes) {
      for (const DType scale_type : codec.scale_types) {
        formats.push_back({codec.index, group_size, scale_type});
      }
    }
  }
  return formats;
}

template <class Predicate>
Formats those(Formats formats, const Predicate& predicate) {
  std::erase_if(formats, [&](const Format& format) { return !predicate(format); });
  return formats;
}

/// Returns the distinct values of a property, as "a, b or c".
template <class Property>
std::string either(const Formats& formats, const Property& property) {
  std::set<decltype(property(formats.front()))> values;
  for (const Format& format : formats) values.insert(property(format));
  const auto last = *values.rbegin();
  values.erase(last);
  return fmt::format("{}{}{}", fmt::join(values, ", "), values.empty() ? "" : " or ", last);
}

/// Keeps those of `formats` whose `property` is `value`. Refuses to leave none.
template <class Property, class Value>
Formats narrow(const Formats& formats, const Property& property, const Value& value,
               std::string_view what_came) {
  Formats kept = those(formats, [&](const Format& format) { return property(format) == value; });
  if (kept.empty()) refuse("{}: expected {}", what_came, either(formats, property));
  return kept;
}

Formats of_declared_mode(const Module& module, const DeclaredFormat& declared) {
  Formats formats = those(all_formats(), [&](const Format& format) {
    return !module.format || mode_of(format) == mode_of(*module.format);
  });
  if (!declared.mode) return formats;
  return narrow(formats, mode_of, *declared.mode,
                fmt::format("{} is declared with mode '{}'", module.weight.name, *declared.mode));
}

std::int64_t row_bits(const Module& module) { return module.weight->shape[-1] * kWordBits; }

/// Returns the formats that fit the declaration and the tensors' types.
Formats scaled_candidates(const Module& module, const DeclaredFormat& declared) {
  const std::string& name = module.weight.name;
  Formats formats = those(of_declared_mode(module, declared),
                          [](const Format& format) { return format.info().is_scaled(); });
  if (formats.empty()) refuse("{} is declared unquantized, but has {}", name, module.scales.name);
  if (!module.format && module.weight->dtype != DType::kUInt32 &&
      module.weight->dtype != DType::kInt32) {
    refuse("{} is {}: expected uint32, since there is {}", name, to_string(module.weight->dtype),
           module.scales.name);
  }

  const std::string in_mode = declared.mode ? " in mode " + *declared.mode : "";
  if (declared.bits) {
    narrow(formats, bits_of, *declared.bits,
           fmt::format("{} is declared with {} bits{}", name, *declared.bits, in_mode));
  }
  if (declared.group_size) {
    narrow(formats, group_size_of, *declared.group_size,
           fmt::format("{} is declared with group size {}{}", name, *declared.group_size, in_mode));
  }

  const DType stored = module.scales->dtype;
  const auto stored_type = [stored](const Format& format) {
    return to_string(stored == format.scale_type ? stored : storage_of(format.scale_type));
  };
  return narrow(formats, stored_type, to_string(stored),
                fmt::format("{} is {}{}", module.scales.name, to_string(stored), in_mode));
}

Format solve_unscaled(const Module& module, const DeclaredFormat& declared,
                      const Columns& columns) {
  // A quantized model leaves some modules as they were, so any known mode may be declared.
  of_declared_mode(module, declared);
  const Part& weight = module.weight;
  const Formats unscaled =
      those(all_formats(), [](const Format& format) { return !format.info().is_scaled(); });
  const auto code_type = [](const Format& format) {
    return to_string(format.info().code_type.value_or(DType::kUInt32));
  };
  const Formats formats = narrow(unscaled, code_type, to_string(weight->dtype),
                                 fmt::format("{} is missing and {} is {}", module.scales.name,
                                             weight.name, to_string(weight->dtype)));
  if (weight->shape[-1] != columns.count) {
    refuse("{} has shape {}: expected {} columns, like {}", weight.name, to_string(weight->shape),
           columns.count, columns.origin);
  }
  return formats.front();
}

void check_columns(const Module& module, const Columns& columns) {
  if (module.columns && *module.columns != columns.count) {
    refuse("{} has {} columns: expected {}, like {}", module.weight.name, *module.columns,
           columns.count, columns.origin);
  }
}

Format checked_ggml_format(const Module& module, const Format& format,
                           const DeclaredFormat& declared, const Columns& columns) {
  check_columns(module, columns);
  if (declared.mode.value_or(std::string(mode_of(format))) != mode_of(format) ||
      declared.bits.value_or(bits_of(format)) != bits_of(format) || declared.group_size) {
    refuse("{} is {}, but another format is declared for it", module.weight.name, mode_of(format));
  }
  return format;
}

Format solve_scaled(const Module& module, const DeclaredFormat& declared, const Columns& columns) {
  Formats formats = scaled_candidates(module, declared);
  check_columns(module, columns);
  // Fractions match no format, and they show in a message how far off the shapes are.
  const auto count = static_cast<double>(columns.count);
  const double group_size = count / static_cast<double>(module.scales->shape[-1]);
  const double bits = static_cast<double>(row_bits(module)) / count;
  const auto finding = [&](const Part& part, const std::string& result) {
    return fmt::format("{} has shape {}, which for {} columns ({}) means {}", part.name,
                       to_string(part->shape), columns.count, columns.origin, result);
  };

  const std::string groups = finding(module.scales, fmt::format("groups of {:g}", group_size));
  if (declared.group_size && *declared.group_size != group_size) {
    refuse("{}: expected the declared {}", groups, *declared.group_size);
  }
  if (module.format) {
    narrow({*module.format}, group_size_of, group_size, groups);
    return *module.format;
  }
  formats = narrow(formats, group_size_of, group_size, groups);
  formats = narrow(formats, bits_of, bits, finding(module.weight, fmt::format("{:g} bits", bits)));
  return formats.front();
}

}  // namespace

/// It takes unquantized modules too, and what `unpack` adds to MLX's layout.
Module from_mlx(const Source& source) {
  source.allow_only("an MLX", {"weight", "scales", "biases", "global_scale", "global_factor",
                               "column_order", "zero_points"});
  Module module{source.find("weight"), source.find("scales"), source.find("biases"),
                source.find("bias"), source.find("global_scale")};
  if (!module.weight) refuse("{} is missing", module.weight.name);
  const int rank = module.weight->shape.rank();
  if (const Part factor = source.find("global_factor")) {
    if (module.global_scale) refuse("{} is there beside {}", factor.name, module.global_scale.name);
    module.global_scale = factor;
    module.global = Module::Global::kFactor;
  }
  if (const Part order = source.find("column_order")) {
    module.column_order = read_column_order(order, rank - 1);
    module.columns = order->shape[-1];
  }
  if (const Part points = source.find("zero_points")) add_zero_points(module, points);
  if (module.scales && module.weight->dtype == DType::kE4M3 && rank > 0 &&
      is_float(module.scales->dtype)) {
    // fp8 is not one of MLX's modes, and the type of its codes tells it from affine.
    module.columns = module.weight->shape[-1];
    const std::int64_t groups = module.scales->shape.rank() == 0 ? 1 : module.scales->shape[-1];
    module.format = format_for(module.weight, Fp8::kMode, 8, ceil_div(*module.columns, groups),
                               DType::kFloat32);
  }
  return module;
}

Columns solve_columns(const Module& module, const DeclaredFormat& declared) {
  if (!module.scales) return {module.weight->shape[-1], module.weight.name};
  if (module.columns) return {*module.columns, module.weight.name};
  const std::int64_t groups = module.scales->shape[-1];
  Formats formats = scaled_candidates(module, declared);
  if (declared.group_size) return {groups * *declared.group_size, "by the declared group size"};

  formats = those(formats, [&](const Format& format) {
    return groups * format.group_size * bits_of(format) == row_bits(module);
  });
  const std::string shapes =
      fmt::format("{} of shape {} with scales of shape {}", module.weight.name,
                  to_string(module.weight->shape), to_string(module.scales->shape));
  if (formats.empty()) refuse("{} fits no bits and group size of its mode", shapes);
  if (formats.size() > 1) {
    const std::string bits = either(formats, bits_of);
    formats =
        those(formats, [&](const Format& format) { return bits_of(format) == declared.bits; });
    if (formats.empty()) refuse("{} may have {} bits: give group_size or bits", shapes, bits);
  }
  return {groups * formats.front().group_size, "by its format"};
}

Format solve_format(const Module& module, const DeclaredFormat& declared, const Columns& columns) {
  if (module.format && module.format->info().names_scales)
    return checked_ggml_format(module, *module.format, declared, columns);
  Format format = module.scales ? solve_scaled(module, declared, columns)
                                : solve_unscaled(module, declared, columns);
  const CodecInfo& codec = format.info();
  const auto forbid = [&](const Part& part) {
    if (part) refuse("{} is there, but mode {} has no such tensor", part.name, codec.mode);
  };
  if (!codec.has_global_scale) forbid(module.global_scale);
  if (!codec.has_offsets) {
    forbid(module.offsets);
    return format;
  }

  if (!module.offsets) refuse("{} is missing: mode {} needs it", module.offsets.name, codec.mode);
  if (codec.has_zero_points) return format;
  format.offset_type = module.offsets->dtype;
  const Formats same_codec =
      those(all_formats(), [&](const Format& other) { return other.codec == format.codec; });
  narrow(
      same_codec, [](const Format& other) { return to_string(other.scale_type); },
      to_string(format.offset_type),
      fmt::format("{} is {}", module.offsets.name, to_string(format.offset_type)));
  return format;
}

}  // namespace switchglu::importers
