// ggml's blocks, as the tensor `MODULE.TYPE` of [rows, the bytes of a row's blocks].
//
// A *reader* knows one type's block. It writes the block's codes as bytes in the order of their
// columns, and its scales and its offsets in the unpacked layout. d and m are float16.

#include "checkpoint/importers/ggml.h"

#include <algorithm>
#include <cstring>

#include "checkpoint/importers/importers.h"
#include "core/refuse.h"
#include "formats/codec_list.h"

namespace switchglu::importers {
namespace {

using Byte = std::uint8_t;

/// ggml spreads `count` codes over runs of `kRun` bytes: a run's lowest `kBits` are its first
/// `kRun` codes, and so on. This adds those fields to the codes, from bit `shift` up.
template <int kBits, int kRun>
void add_fields(const Byte* __restrict from, int count, int shift, Byte* __restrict codes) {
  constexpr int kFields = 8 / kBits;
  for (int first = 0; first < count; first += kFields * kRun, from += kRun) {
    for (int field = 0; field < kFields; ++field, codes += kRun) {
      for (int i = 0; i < kRun; ++i)
        codes[i] |= (from[i] >> field * kBits & ((1 << kBits) - 1)) << shift;
    }
  }
}

void write_half(float value, Byte* to) {
  const Float16 half = from_float<Float16>(value);
  std::memcpy(to, &half, sizeof half);
}

/// [d][any m][any fifth bits][codes]. Without m, the middle code is zero.
template <int kBits, bool kHasMinimum>
struct PlainReader {
  static constexpr int kWeights = 32, kCodeBits = kBits;

  static Format format() {
    const Format affine = make_format("affine", kBits, 32, DType::kFloat16);
    return kHasMinimum ? affine : with_zero_points(affine, true).value_or(affine);
  }
  static void codes(const Byte* block, Byte* to) {
    const Byte* from = block + (kHasMinimum ? 4 : 2);
    if constexpr (kBits == 8) {
      for (int i = 0; i < 32; ++i) to[i] = from[i] ^ 0x80;
    } else {
      if constexpr (kBits == 5) add_fields<1, 1>(from, 32, 4, to);
      add_fields<4, 16>(from + (kBits == 5 ? 4 : 0), 32, 0, to);
    }
  }
  static void scales(const Byte* block, Byte* to) { std::memcpy(to, block, 2); }
  static void offsets(const Byte* block, Byte* to) {
    if constexpr (kHasMinimum) {
      std::memcpy(to, block + 2, 2);
    } else if constexpr (kBits == 4) {
      *to = kSymmetricZeroPoint;
    } else {
      write_half(-to_float(load_unaligned<Float16>(block)) * (1 << (kBits - 1)), to);
    }
  }
};

/// [exponent][codes]
struct Mxfp4Reader {
  static constexpr int kWeights = 32, kCodeBits = 4;

  static Format format() { return make_format(Mxfp4::kMode, 0, 0, DType::kE8M0); }
  static void codes(const Byte* block, Byte* to) { add_fields<4, 16>(block + 1, 32, 0, to); }
  static void scales(const Byte* block, Byte* to) { *to = *block; }
  static void offsets(const Byte* /*block*/, Byte* /*to*/) {}
};

/// A K-quant's block is two of formats/super_block.h's, which both get the d and dmin at
/// `kScalesAt`.
template <class Codec, int kScalesAt>
struct SuperBlockReader {
  static constexpr int kWeights = 256, kCodeBits = Codec::Code::kBits;

  static Format format() { return make_format(Codec::kMode, 0, 0, DType::kFloat16); }
  static void scales(const Byte* block, Byte* to) {
    std::array<Byte, SuperBlock::kScaleBytes> halves{};
    std::memcpy(halves.data(), block + kScalesAt, Codec::kSuperBlock.has_minimums() ? 4 : 2);
    std::ranges::copy(halves, std::ranges::copy(halves, to).out);
  }
};

/// [a nibble of s and one of m for each sub-block][codes][d][dmin]
struct Q2KReader : SuperBlockReader<Q2K, 80> {
  static void codes(const Byte* block, Byte* to) { add_fields<2, 32>(block + 16, 256, 0, to); }
  static void offsets(const Byte* block, Byte* to) {
    for (int i = 0; i < 16; i += 2) {
      Byte* own = to + i / 8 * SuperBlock::kIntegerBytes + i % 8 / 2;
      own[0] = (block[i] & 15) | block[i + 1] << 4;
      own[4] = block[i] >> 4 | (block[i + 1] & 0xF0);
    }
  }
};

/// [the codes' high bits][their low bits][the low 4 bits of each s + 32][its high 2 bits][d]
struct Q3KReader : SuperBlockReader<Q3K, 108> {
  static void codes(const Byte* block, Byte* to) {
    add_fields<1, 32>(block, 256, 2, to);
    add_fields<2, 32>(block + 32, 256, 0, to);
  }
  static void offsets(const Byte* block, Byte* to) {
    std::array<Byte, 16> biased{};
    add_fields<4, 8>(block + 96, 16, 0, biased.data());
    add_fields<2, 4>(block + 104, 16, 4, biased.data());
    for (int i = 0; i < 16; ++i) to[i] = biased[i] - 32;
  }
};

/// [d][dmin][eight s and eight m of 6 bits][any fifth bits][codes]
template <class Codec>
struct Q4KReader : SuperBlockReader<Codec, 0> {
  static void codes(const Byte* block, Byte* to) {
    constexpr bool kHasFifth = Codec::Code::kBits == 5;
    if constexpr (kHasFifth) add_fields<1, 32>(block + 16, 256, 4, to);
    add_fields<4, 32>(block + (kHasFifth ? 48 : 16), 256, 0, to);
  }
  /// The first four s and m have a byte each, whose top bits are those of the last four.
  static void offsets(const Byte* block, Byte* to) {
    const Byte* packed = block + 4;
    for (int i = 0; i < 8; ++i) {
      to[i] = packed[i] & 63;
      to[8 + i] = (packed[8 + i % 4] >> i / 4 * 4 & 15) | packed[i] >> 6 << 4;
    }
  }
};

/// [the codes' low 4 bits][their high 2 bits][each s][d]
struct Q6KReader : SuperBlockReader<Q6K, 208> {
  static void codes(const Byte* block, Byte* to) {
    add_fields<4, 64>(block, 256, 0, to);
    add_fields<2, 32>(block + 128, 256, 4, to);
  }
  static void offsets(const Byte* block, Byte* to) { std::memcpy(to, block + 192, 16); }
};

/// These are in the order of `ggml::kTypes`.
using Readers = TypeList<PlainReader<4, false>, PlainReader<4, true>, PlainReader<5, false>,
                         PlainReader<5, true>, PlainReader<8, false>, Q2KReader, Q3KReader,
                         Q4KReader<Q4K>, Q4KReader<Q5K>, Q6KReader, Mxfp4Reader>;
static_assert(Readers::kSize == ggml::kTypes.size());

/// Packs bytes into a bit stream, eight at a time, by merging neighbours three times over.
template <int kBits>
void pack_codes(const Byte* codes, int count, Byte* to) {
  for (int first = 0; first < count; first += 8, to += kBits) {
    auto eight = load_unaligned<std::uint64_t>(codes + first);
    eight = (eight & 0x00FF00FF00FF00FF) | (eight & 0xFF00FF00FF00FF00) >> (8 - kBits);
    eight = (eight & 0x0000FFFF0000FFFF) | (eight & 0xFFFF0000FFFF0000) >> (16 - 2 * kBits);
    eight = (eight & 0x00000000FFFFFFFF) | (eight & 0xFFFFFFFF00000000) >> (32 - 4 * kBits);
    std::memcpy(to, &eight, kBits);
  }
}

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
  constexpr int kWeights = Reader::kWeights;
  module.weight =
      part(DType::kUInt32, kWeights * Reader::kCodeBits / 8, [](const Byte* block, Byte* to) {
        std::array<Byte, kWeights> codes{};
        Reader::codes(block, codes.data());
        pack_codes<Reader::kCodeBits>(codes.data(), kWeights, to);
      });
  const int groups = type.weights / format.group_size;
  module.scales = part(format.scale_type, groups * static_cast<int>(format.scale_bytes()),
                       [](const Byte* block, Byte* to) { Reader::scales(block, to); });
  if (format.info().has_offsets) {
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
  return visit_type(Readers{}, type - ggml::kTypes.begin(), [&]<class Reader>(Reader) {
    return import_blocks<Reader>(source, *type, blocks);
  });
}

Module from_super_blocks(const Source& source) {
  source.allow_only("a K-quant", {"weight", "super_scales", "sub_scales"});
  Module module{require(source.find("weight"), kWords, 2),
                require(source.find("super_scales"), {DType::kFloat16}, 2),
                require(source.find("sub_scales"), {DType::kUInt64}, 2), source.find("bias")};
  const std::int64_t rows = module.weight->shape[0];
  const std::int64_t groups = module.offsets->shape[1];
  check_shape(module.offsets, {rows, groups}, module.weight);
  check_shape(module.scales, {rows, 2 * groups}, module.offsets);
  module.columns = groups * SuperBlock::kColumns;
  for (const CodecInfo& codec : codecs()) {
    if (codec.has_super_blocks() &&
        groups * SuperBlock::kColumns * codec.bits == module.weight->shape[1] * kWordBits)
      module.format = make_format(codec.mode, 0, 0, DType::kFloat16);
  }
  if (!module.format) {
    refuse("{} has shape {}, which fits no K-quant of {} super-blocks", module.weight.name,
           to_string(module.weight->shape), groups);
  }
  return module;
}

}  // namespace switchglu::importers
