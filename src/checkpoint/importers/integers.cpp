// Integer codes whose weights are scale * (code - zero point), with N rows, K columns, b bits and G
// groups. All become the affine format. At 4 bits with 16-bit scales it keeps the zero points, and
// otherwise it has the offset -scale * zero point.
//
// GPTQ                                        AWQ's gemm layout, of 4 bits
//     qweight  [K * b / 32, N]   a column         qweight  [K, N / 8]   eight rows to a word
//     qzeros   [G, N * b / 32]   of words is      qzeros   [G, N / 8]   likewise
//     scales   [G, N]            a bit stream     scales   [G, N]
//     g_idx    [K]               each column's group
//
// compressed-tensors, whose packed values are stored plus 2^(b - 1). ModelOpt's W8A16 is its int8.
//     weight_packed      [N, K * b / 32]   bit streams, or else
//     weight             [N, K]            int8
//     weight_scale       [N, G]            for int8, also [N] or one for all
//     weight_zero_point  [N * b / 32, G]   a column of words is a bit stream, or else
//                        like the scales   int8; absent if symmetric
//     weight_g_idx       [K]               each column's group
//     weight_shape       N and K, unless the configuration gives b

#include <algorithm>
#include <numeric>
#include <vector>

#include "checkpoint/importers/importers.h"
#include "core/refuse.h"
#include "formats/codecs/affine.h"
#include "ops/backend.h"

namespace switchglu::importers {

namespace {

using Packing = PackedIntegers::Packing;

struct IntegerMatrix {
  Part codes;  ///< the checkpoint's tensor
  std::int64_t rows, columns;
  int bits;
  Part scales;  ///< [rows, blocks] or transposed, or one for all
  bool is_transposed;
  Part zeros;                  ///< the checkpoint's tensor, if it has one
  PackedIntegers zero_points;  ///< with a stream for each block
  /// Whether every zero point is a power of two. Times any other, only float32 holds a 16-bit
  /// scale.
  bool is_symmetric;

  /// Returns how many columns share a scale.
  [[nodiscard]] std::int64_t block(const Source& source) const {
    return solve_block(columns, scales->shape[is_transposed ? 0 : 1], source.scheme.block_columns,
                       scales, codes);
  }

  /// The caller still has to say how the codes are converted.
  [[nodiscard]] Module import(const Source& source) const {
    const std::int64_t blocks = scales->shape[is_transposed ? 0 : 1];
    const bool is_shared = !is_transposed && scales->shape.elements() == 1;
    if (!is_shared)
      check_shape(scales, is_transposed ? Shape{blocks, rows} : Shape{rows, blocks}, codes);
    if (zeros && zeros->device != scales->device) {
      refuse("{} is on {}, but {} is on {}", zeros.name, to_string(zeros->device), scales.name,
             to_string(scales->device));
    }
    const std::int64_t row_stride = is_transposed ? 1 : blocks;
    const Rows wanted = source.wanted_rows(codes, rows);
    ConvertScales op{.group_size = group_size_for(columns, block(source), scales),
                     .block_columns = block(source),
                     .row_stride = is_shared ? 0 : row_stride,
                     .column_stride = is_transposed ? rows : 1,
                     .first_row = wanted.first,
                     .row_step = wanted.step,
                     .to_type = scales->dtype};
    Format format = format_for(codes, Affine<4>::kMode, bits, op.group_size, scales->dtype);
    const Shape bytes{rows, columns * bits / 8};
    Module module{
        .weight = Part{codes.name, TensorView{codes->data, DType::kUInt8, bytes, codes->device}},
        .scales = convert_scales(scales, {wanted.count}, columns, op),
        .bias = source.find("bias"),
        .columns = columns};
    op.zero_points = zero_points;
    format.offset_type = is_symmetric ? scales->dtype : DType::kFloat32;
    if (has_codes_as_zero_points())
      format = with_zero_points(format, is_symmetric).value_or(format);
    op.to_type = format.offset_type;
    module.offsets = convert_scales(scales, {wanted.count}, columns, op);
    module.format = format;
    return module;
  }

  /// Returns the wanted rows of the codes, which `write(to)` converts.
  template <class Write>
  [[nodiscard]] Part converted(const Rows& wanted, const Write& write) const {
    const Shape bytes{wanted.count, columns * bits / 8};
    return {codes.name, TensorView{nullptr, DType::kUInt8, bytes, codes->device},
            [write](std::int64_t /*index*/, std::byte* to) { write(to); }};
  }

  /// Only an int8 tensor can hold a zero point that is no code.
  [[nodiscard]] bool has_codes_as_zero_points() const {
    if (!zeros || zero_points.packing != Packing::kInt8) return true;
    return std::ranges::all_of(host_bytes(zeros), [&](std::byte point) {
      return (static_cast<std::int8_t>(point) + (1 << (bits - 1))) >> bits == 0;
    });
  }

  /// Returns the columns in the order of the groups that act-order's `g_idx` gives them, or nothing
  /// where they are in it already. Refuses groups of another size than the scales' blocks.
  [[nodiscard]] std::vector<std::int32_t> column_order(const Source& source,
                                                       const Part& g_idx) const {
    if (!g_idx && source.scheme.needs_g_idx && block(source) < columns) {
      refuse("{} is missing, but the configuration declares act-order", g_idx.name);
    }
    // compressed-tensors gives -1 to every column of a module that it has not reordered.
    if (!g_idx || (!is_transposed && is_filled_with(g_idx, 0xFF))) return {};
    check_shape(require(g_idx, kWords, 1), {columns}, codes);
    const auto groups = download<std::int32_t>(g_idx->device, g_idx->data, columns);
    const bool is_sorted = std::ranges::is_sorted(groups);
    std::vector<std::int32_t> order(columns);
    std::iota(order.begin(), order.end(), 0);
    if (!is_sorted)
      std::ranges::stable_sort(order, {}, [&](std::int32_t column) { return groups[column]; });
    const std::int64_t size = block(source);
    for (std::int64_t i = 0; i < columns; ++i) {
      if (groups[order[i]] == i / size) continue;
      refuse("{} puts column {} in group {}: expected {} columns in each group from 0 on",
             g_idx.name, order[i], groups[order[i]], size);
    }
    return is_sorted ? std::vector<std::int32_t>() : order;
  }

  /// Imports codes that have a stream for each row.
  [[nodiscard]] Module import(const Source& source, PackedIntegers streams,
                              const Part& g_idx) const {
    Module module = import(source);
    module.column_order = column_order(source, g_idx);
    const bool is_whole_words =
        module.column_order.empty() && streams.packing == Packing::kBitStream;
    if (is_whole_words && streams.word_stride == 4) return module;
    const Rows wanted = source.wanted_rows(codes, rows);
    streams.data += wanted.first * streams.stream_stride;
    streams.stream_stride *= wanted.step;
    module.weight = converted(wanted, [streams, is_whole_words, order = module.column_order,
                                       device = codes->device,
                                       extent = Extent{wanted.count, columns}](std::byte* to) {
      if (is_whole_words) {
        convert(device, CopyStrided{{extent.rows, extent.columns * streams.bits / kWordBits},
                                    4,
                                    streams.data,
                                    streams.stream_stride,
                                    streams.word_stride,
                                    to});
        return;
      }
      const auto on_device = order.empty() ? nullptr : upload<std::int32_t>(device, order);
      convert(device, GatherCodes{{extent.rows, extent.columns / 8}, streams, on_device.get(), to});
    });
    return module;
  }
};

/// Returns the number of bits, which the zero points' shape gives.
int solve_bits(const Part& zeros, std::int64_t rows, const Scheme& scheme) {
  const std::int64_t bits = zeros->shape[1] * kWordBits / rows;
  const bool has_wide = scheme.has_wide_streams || scheme.packing == Scheme::Packing::kGptqPlanar;
  if (bits != 8 && (bits < 2 || bits > (has_wide ? 6 : 4))) {
    refuse("{} has shape {}, which for {} rows means {} bits: expected 2, 3, 4{} or 8", zeros.name,
           to_string(zeros->shape), rows, bits, has_wide ? ", 5, 6" : "");
  }
  return static_cast<int>(bits);
}

/// Refuses a zero point other than the middle code, which the offsets' type would round.
void check_all_middle(const Part& zeros, PackedIntegers points, std::int64_t rows) {
  const std::vector<std::byte> bytes = host_bytes(zeros);
  points.data = bytes.data();
  // Where every run of 32 points has the same bytes, the first stands for all.
  const bool repeats = rows % kWordBits == 0 &&
                       std::equal(bytes.begin() + 4L * points.bits, bytes.end(), bytes.begin());
  for (std::int64_t block = 0; block < (repeats ? 1 : zeros->shape[0]); ++block) {
    for (std::int64_t row = 0; row < (repeats ? kWordBits : rows); ++row) {
      if (const int middle = 1 << (points.bits - 1); points(block, row) != middle) {
        refuse("{} holds the zero point {}, but sym means {}: check sym and checkpoint_format",
               zeros.name, points(block, row), middle);
      }
    }
  }
}

std::int64_t read_columns(const Part& shape, const Part& words, const Scheme& scheme) {
  const std::int64_t row_bits = words->shape[1] * kWordBits;
  if (!shape && scheme.integer_bits.size() == 1 && row_bits % *scheme.integer_bits.begin() == 0)
    return row_bits / *scheme.integer_bits.begin();
  check_shape(require(shape, {DType::kInt64, DType::kInt32}, 1), {2}, words);
  const std::vector<std::byte> bytes = host_bytes(shape);
  const std::int64_t columns = shape->dtype == DType::kInt64
                                   ? load_unaligned<std::int64_t>(bytes.data() + 8)
                                   : load_unaligned<std::int32_t>(bytes.data() + 4);
  if (columns < 1 || row_bits % columns != 0 || row_bits / columns > 8) {
    refuse(
        "{} gives {} columns, but {} has rows of {} bits: expected up to 8 for each, and no gaps",
        shape.name, columns, words.name, row_bits);
  }
  return columns;
}

Module from_compressed_tensors(const Source& source, const Part& codes, std::int64_t columns,
                               const PackedIntegers& streams) {
  const std::int64_t rows = codes->shape[0];
  Part scales = source.find("weight_scale");
  const Part zeros = source.find("weight_zero_point");
  if (!zeros && source.scheme.needs_zero_points) refuse("{} is missing", zeros.name);
  const bool is_packed = zeros && zeros->dtype != DType::kInt8;
  if (scales && !is_packed) check_shape(zeros, scales->shape, scales);
  if (scales && scales->shape.rank() < 2) {
    scales.tensor =
        TensorView{scales->data, scales->dtype, {scales->shape.elements(), 1}, scales->device};
  }
  const std::int64_t blocks = require(scales, kFloats, 2)->shape[1];
  PackedIntegers zero_points{zeros ? bytes_of(zeros) : nullptr, streams.bits, Packing::kInt8, 1,
                             scales->shape.elements() == 1 ? 0 : blocks};
  if (is_packed) {
    check_shape(require(zeros, kWords, 2), {ceil_div(rows * streams.bits, kWordBits), blocks},
                codes);
    zero_points = {bytes_of(zeros), streams.bits, Packing::kBitStream, 4, 4 * blocks};
  }
  const IntegerMatrix matrix{codes,        rows,        columns,
                             streams.bits, scales,      false,
                             zeros,        zero_points, !is_packed && is_filled_with(zeros, 0)};
  return matrix.import(source, streams, source.find("weight_g_idx"));
}

}  // namespace

Module from_gptq(const Source& source) {
  source.allow_only("a GPTQ", {"qweight", "qzeros", "scales", "g_idx"});
  const Part words = require(source.find("qweight"), kWords, 2);
  const Part zeros = require(source.find("qzeros"), kWords, 2);
  const Part scales = require(source.find("scales"), kFloats, 2);
  const std::int64_t rows = words->shape[1];
  const int bits = solve_bits(zeros, rows, source.scheme);
  check_shape(zeros, {scales->shape[0], ceil_div(rows * bits, kWordBits)}, scales);
  const bool is_planar =
      source.scheme.packing == Scheme::Packing::kGptqPlanar && kWordBits % bits != 0;
  if (is_planar && (rows % kWordBits != 0 || words->shape[0] % bits != 0)) {
    refuse("{} has shape {}: expected whole runs of 32 codes", words.name, to_string(words->shape));
  }

  const Packing packing = is_planar ? Packing::kBitPlanes : Packing::kBitStream;
  const bool is_version_1 = source.scheme.packing == Scheme::Packing::kGptqV1;
  const IntegerMatrix matrix{
      .codes = words,
      .rows = rows,
      .columns = words->shape[0] * kWordBits / bits,
      .bits = bits,
      .scales = scales,
      .is_transposed = true,
      .zeros = zeros,
      .zero_points = {bytes_of(zeros), bits, is_version_1 ? Packing::kLessOne : packing,
                      4 * zeros->shape[1]},
      .is_symmetric = source.scheme.is_symmetric};
  Module module =
      matrix.import(source, {bytes_of(words), bits, packing, 4, 4 * rows}, source.find("g_idx"));
  // Up's zero points are checked with gate's, where one tensor holds both.
  if (matrix.is_symmetric && (!source.half || source.half->index == 0)) {
    module.offsets.convert = [zeros, rows, points = matrix.zero_points,
                              write = module.offsets.convert](std::int64_t index, std::byte* to) {
      check_all_middle(zeros, points, rows);
      write(index, to);
    };
  }
  return module;
}

Module from_awq(const Source& source) {
  source.allow_only("an AWQ", {"qweight", "qzeros", "scales"});
  const Part words = require(source.find("qweight"), kWords, 2);
  const Part zeros = require(source.find("qzeros"), kWords, 2);
  const Part scales = require(source.find("scales"), kFloats, 2);
  const Extent tiles{words->shape[1], words->shape[0] / 8};
  check_shape(zeros, {scales->shape[0], tiles.rows}, words);
  const IntegerMatrix matrix{.codes = words,
                             .rows = 8 * tiles.rows,
                             .columns = words->shape[0],
                             .bits = 4,
                             .scales = scales,
                             .is_transposed = true,
                             .zeros = zeros,
                             .zero_points = {bytes_of(zeros), 4, Packing::kAwq, 4 * tiles.rows},
                             .is_symmetric = false};
  Module module = matrix.import(source);
  const Rows wanted = source.wanted_rows(words, matrix.rows);
  module.weight = matrix.converted(wanted, [words, tiles, wanted](std::byte* to) {
    convert(words->device, TransposeAwq{tiles, bytes_of(words), to, wanted});
  });
  return module;
}

Module from_pack_quantized(const Source& source) {
  source.allow_only("a pack-quantized", {"weight_packed", "weight_scale", "weight_zero_point",
                                         "weight_g_idx", "weight_shape"});
  const Part words = require(source.find("weight_packed"), kWords, 2);
  const std::int64_t columns = read_columns(source.find("weight_shape"), words, source.scheme);
  const auto bits = static_cast<int>(words->shape[1] * kWordBits / columns);
  return from_compressed_tensors(source, words, columns,
                                 {bytes_of(words), bits, Packing::kBitStream, 4 * words->shape[1]});
}

Module from_int8(const Source& source) {
  source.allow_only("an int8", {"weight", "weight_scale", "weight_zero_point", "weight_g_idx"});
  const Part bytes = require(source.find("weight"), {DType::kInt8}, 2);
  return from_compressed_tensors(source, bytes, bytes->shape[1],
                                 {bytes_of(bytes), 8, Packing::kInt8, bytes->shape[1], 1});
}

}  // namespace switchglu::importers
