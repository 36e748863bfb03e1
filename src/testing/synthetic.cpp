#include "testing/synthetic.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "core/common.h"
#include "core/random.h"
#include "core/refuse.h"
#include "core/system.h"
#include "formats/codec_list.h"
#include "ops/activation.h"

namespace switchglu {
namespace {

/// Calls `fill(random, index)` for every index, with the same numbers on any count of threads.
template <class Fill>
void fill_in_parallel(std::int64_t count, std::uint64_t seed, const Fill& fill) {
  constexpr std::int64_t kBlock = 1 << 16;
#pragma omp parallel for num_threads(thread_count()) if (count > kBlock)
  for (std::int64_t block = 0; block < ceil_div(count, kBlock); ++block) {
    Random random(seed, block);
    const std::int64_t end = std::min(count, (block + 1) * kBlock);
    for (std::int64_t index = block * kBlock; index < end; ++index) fill(random, index);
  }
}

/// Uniform, with mean zero and the given standard deviation.
void fill_floats(std::byte* out, DType dtype, std::int64_t count, float deviation,
                 std::uint64_t seed) {
  const float bound = std::numbers::sqrt3_v<float> * deviation;
  fill_in_parallel(count, seed, [&](Random& random, std::int64_t index) {
    write_float(out, dtype, index, random.uniform(-bound, bound));
  });
}

void fill_codes(std::byte* out, std::int64_t words, const CodecInfo& codec, std::uint64_t seed) {
  // Without its lowest exponent bit, no E4M3 code is NaN.
  const std::uint32_t mask = codec.code_type == DType::kE4M3 ? 0xF7F7F7F7 : 0xFFFFFFFF;
  fill_in_parallel(words, seed, [&](Random& random, std::int64_t index) {
    const std::uint32_t word = static_cast<std::uint32_t>(random.bits()) & mask;
    std::memcpy(out + 4 * index, &word, 4);
  });
}

struct Moments {
  float mean = 0;
  float deviation = 0;
};

Moments moments_of_codes(const Format& format) {
  return visit_codec(format, []<class Codec>(Codec) {
    constexpr std::uint32_t kCount = 1U << std::min(Codec::Element::kBits, 8);
    float mean = 0;
    float square = 0;
    for (std::uint32_t code = 0; code < kCount; ++code) {
      const float value = Codec::Element::value(code);
      mean += value / kCount;
      square += value * value / kCount;
    }
    return Moments{mean, std::sqrt(square - mean * mean)};
  });
}

/// The bits of a `dtype` near `value`, which is positive if the type has one byte.
std::uint32_t encode(float value, DType dtype) {
  std::uint32_t bits = 0;
  if (is_float(dtype)) {
    visit_float(dtype, [&]<class T>(T) {
      const T rounded = from_float<T>(value);
      std::memcpy(&bits, &rounded, sizeof rounded);
    });
  } else {
    while (read_float(&bits, dtype, 0) < value) ++bits;
  }
  return bits;
}

/// Scales that give weights about `deviation`, and offsets that about centre them.
void fill_groups(std::byte* scales, std::byte* offsets, std::int64_t count, const Format& format,
                 float deviation, std::uint64_t seed) {
  struct Group {
    std::uint32_t scale, offset;
  };
  const Moments codes = moments_of_codes(format);
  Random palette_random(~seed);
  std::array<Group, 256> palette{};
  for (Group& group : palette) {
    float scale = deviation / codes.deviation * palette_random.uniform(0.5F, 1.5F);
    if (format.info().has_offsets && palette_random.below(2) == 0) scale = -scale;
    const float offset = -scale * codes.mean * palette_random.uniform(0.9F, 1.1F);
    group.scale = encode(scale, format.scale_type);
    if (!format.info().has_zero_points) {
      group.offset = encode(offset, format.offset_type);
    } else {
      group.offset = format.is_symmetric ? kSymmetricZeroPoint : 6 + palette_random.below(4);
    }
  }
  const std::size_t scale_bytes = format.scale_bytes();
  const std::size_t offset_bytes = format.offset_bytes();
  fill_in_parallel(count, seed, [&](Random& random, std::size_t index) {
    const Group& group = palette[random.bits() % palette.size()];
    std::memcpy(scales + index * scale_bytes, &group.scale, scale_bytes);
    if (offsets != nullptr)
      std::memcpy(offsets + index * offset_bytes, &group.offset, offset_bytes);
  });
}

/// Every bit but those of d and dmin is random, and any minimums about centre the weights.
void fill_super_blocks(std::byte* headers, std::int64_t count, const Format& format,
                       float deviation, std::uint64_t seed) {
  const SuperBlock block = format.info().super_block;
  const Moments codes = moments_of_codes(format);
  const int odd = block.scales == SuperBlock::Scales::kOdd ? 1 : 0;
  const int sign = block.scales == SuperBlock::Scales::kSigned ? 1 : 0;
  const float largest = std::ldexp(1.0F, block.scale_bits + odd - sign);
  fill_in_parallel(count, seed, [&](Random& random, std::int64_t index) {
    std::byte* header = headers + index * block.header_bytes();
    const std::array bits{random.bits(), random.bits()};
    std::memcpy(header, bits.data(), block.header_bytes());
    const float d = deviation / codes.deviation / largest * random.uniform(0.75F, 2);
    write_float(header, DType::kFloat16, 0, d);
    if (block.has_minimums) write_float(header, DType::kFloat16, 1, d * codes.mean);
  });
}

}  // namespace

GluSpec make_glu_spec(const Format& format, std::int64_t experts, std::int64_t hidden_size,
                      std::int64_t intermediate_size, bool has_bias, Activation activation) {
  for (const std::int64_t columns : {hidden_size, intermediate_size}) {
    if (format.group_size != 0 && columns % format.group_size != 0) {
      refuse("a width of {} cannot be stored in groups of {}", columns, format.group_size);
    }
  }
  const MatrixSpec gate_up{format, experts, intermediate_size, hidden_size, has_bias};
  return {
      gate_up, gate_up, {format, experts, hidden_size, intermediate_size, has_bias}, activation};
}

void add_glu(SyntheticWeights& weights, std::string_view prefix, const GluSpec& spec,
             std::uint64_t seed, bool is_stacked) {
  Random seeds(seed);
  if (spec.has_gate())
    weights.add_projection(fmt::format("{}.gate_proj", prefix), spec.gate, seeds.bits(),
                           is_stacked);
  weights.add_projection(fmt::format("{}.up_proj", prefix), spec.up, seeds.bits(), is_stacked);
  weights.add_projection(fmt::format("{}.down_proj", prefix), spec.down, seeds.bits(), is_stacked);
}

SyntheticGlu::SyntheticGlu(const GluSpec& spec, std::uint64_t seed) : spec_(spec) {
  add_glu(*this, kPrefix, spec, seed);
}

LoadOptions SyntheticGlu::options(Device device) const {
  const Activation& activation = spec_.activation;
  LoadOptions options{.device = device, .activation = activation.kind};
  // Shapes alone would make it affine, with the offsets missing.
  if (spec_.gate.format.info().mode == Fp8::kMode) options.mode = Fp8::kMode;
  if (has_alpha(activation.kind)) options.swiglu_alpha = activation.alpha;
  if (has_limit(activation.kind)) options.swiglu_limit = activation.limit;
  return options;
}

void SyntheticWeights::add_projection(std::string_view name, const MatrixSpec& spec,
                                      std::uint64_t seed, bool is_stacked, float gain) {
  const std::string path = fmt::format("{}.", name);
  const Shape rows = is_stacked ? Shape{spec.experts, spec.rows} : Shape{spec.rows};
  const auto rows_of = [&](std::int64_t columns) {
    Shape shape = rows;
    shape.push_back(columns);
    return shape;
  };
  const Format& format = spec.format;
  const CodecInfo& codec = format.info();
  const float deviation = gain / std::sqrt(static_cast<float>(spec.columns));
  if (spec.has_bias) {
    std::byte* bias = add_tensor(path + "bias", DType::kBFloat16, rows);
    fill_floats(bias, DType::kBFloat16, rows.elements(), 0.5F, seed + 1);
  }
  if (codec.code_type && !codec.is_scaled()) {
    const Shape shape = rows_of(spec.columns);
    std::byte* weights = add_tensor(path + "weight", *codec.code_type, shape);
    fill_floats(weights, *codec.code_type, shape.elements(), deviation, seed);
    return;
  }
  const Shape words = rows_of(spec.row_bytes() / 4);
  fill_codes(add_tensor(path + "weight", DType::kUInt32, words), words.elements(), codec, seed);
  const Shape groups = rows_of(spec.groups());
  std::byte* scales = add_tensor(path + codec.scales_suffix(), format.scale_storage(),
                                 rows_of(spec.scale_elements()));
  if (codec.has_super_blocks()) {
    fill_super_blocks(scales, groups.elements(), format, deviation, seed + 2);
    return;
  }
  const std::string offsets_name = path + (codec.has_zero_points ? "zero_points" : "biases");
  std::byte* offsets =
      codec.has_offsets ? add_tensor(offsets_name, format.offset_type, groups) : nullptr;
  fill_groups(scales, offsets, groups.elements(), format, deviation, seed + 2);
}

void SyntheticWeights::add_factors(const std::string& name, DType dtype, const Shape& shape,
                                   std::uint64_t seed) {
  std::byte* values = add_tensor(name, dtype, shape);
  fill_in_parallel(shape.elements(), seed, [&](Random& random, std::int64_t index) {
    write_float(values, dtype, index, random.uniform(0.5F, 1.5F));
  });
}

void SyntheticWeights::add_copy(const std::string& name, DType dtype, const Shape& shape,
                                const void* values) {
  std::copy_n(static_cast<const std::byte*>(values), shape.elements() * size_of(dtype),
              add_tensor(name, dtype, shape));
}

void SyntheticWeights::add_alias(std::string_view name, std::string_view model) {
  const std::string prefix = fmt::format("{}.", model);
  for (auto at = weights_.lower_bound(prefix);
       at != weights_.end() && at->first.starts_with(prefix); ++at) {
    weights_.emplace(fmt::format("{}.{}", name, at->first.substr(prefix.size())), at->second);
  }
}

std::byte* SyntheticWeights::add_tensor(const std::string& name, DType dtype, const Shape& shape) {
  TensorView& view = weights_[name] = {.dtype = dtype, .shape = shape};
  std::byte* data = storage_.emplace_back(view.bytes()).data();
  view.data = data;
  return data;
}

}  // namespace switchglu
