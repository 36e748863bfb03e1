// The table is the module `ngram_embedding`, or its shards `ngram_embedding.shard_N`, which MLX's
// converters call `ngram_embedding.shards.N`:
//
//     floats   weight
//     MLX      weight, scales and any biases, in any of its formats
//     FP8      weight in E4M3, times the whole table's one `weight_scale`
//     NVFP4    weight and weight_scale, times the whole table's one `weight_scale_2`
//     GGUF     ggml's blocks

#include "checkpoint/ngram_table.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <set>
#include <utility>

#include "checkpoint/import.h"
#include "checkpoint/importers/importers.h"
#include "core/refuse.h"
#include "core/system.h"
#include "formats/codec_list.h"
#include "ops/backend.h"

namespace switchglu {

namespace {

using importers::require;

/// The table's shards have no scales of their own in FP8, so every row gets this one.
constexpr float kUnitScale = 1;
constexpr std::string_view kTable = ".ngram_embedding";
constexpr const char* kMultipliers = ".layer_multipliers";
constexpr const char* kHeadSizes = ".ngram_heads_vocab_sizes";
constexpr const char* kHeadOffsets = ".ngram_heads_offsets";
constexpr std::array kConstants{kMultipliers, kHeadSizes, kHeadOffsets};

std::vector<std::int64_t> read_constants(const Weights& weights, const std::string& name,
                                         std::int64_t count) {
  const Part part = require(importers::find_part(weights, name), {DType::kInt64}, 1);
  if (part->shape[0] != count)
    refuse("{} has {} values, but config.json calls for {}", name, part->shape[0], count);
  return download<std::int64_t>(part->device, part->data, count);
}

}  // namespace

bool is_in_ngram_table(std::string_view tensor) {
  static const std::string marker = fmt::format(".ple.ple_embedding{}.", kTable);
  return tensor.find(marker) != std::string_view::npos;
}

MappedTable::MappedTable(const Checkpoint& checkpoint, const std::string& name, int columns,
                         Access access)
    : columns_(columns) {
  if (columns < 1 || columns % Dequantize::kVector != 0)
    refuse("{} would have rows of {}: expected a multiple of {}", name, columns,
           Dequantize::kVector);
  const Weights& weights = checkpoint.tensors();
  std::optional<float> factor;
  for (const std::string& scale : {name + ".weight_scale_2", name + ".weight_scale"}) {
    if (!factor && weights.contains(scale))
      factor = import_floats(weights, scale, 1, {{1}, {}}).front();
  }
  std::set<std::string, std::less<>> modules{name};
  if (const std::string_view type = importers::ggml_suffix({weights, {}, name}); !type.empty()) {
    if (factor) refuse("{} has ggml's blocks, and so no place for a scale", name);
    add_blocks(checkpoint, name, type, access);
  } else if (weights.contains(name + ".weight")) {
    add_shard(checkpoint, name, factor, access);
  } else {
    const std::string stem =
        name + (entries_under(weights, name + ".shards").empty() ? ".shard_" : ".shards.");
    const auto shard = [&] { return stem + std::to_string(shards_.size()); };
    do {
      modules.insert(shard());
      add_shard(checkpoint, shard(), factor, access);
    } while (weights.contains(shard() + ".weight"));
  }
  for (const auto& [tensor, rank] : entries_under(checkpoint.catalog(), name)) {
    if (!modules.contains(tensor.substr(0, tensor.rfind('.'))))
      refuse("{} has no place in a table whose parts end after {}", tensor, shards_.size());
  }
}

void MappedTable::add_shard(const Checkpoint& checkpoint, const std::string& name,
                            std::optional<float> factor, Access access) {
  const Config& config = checkpoint.config();
  const Scheme scheme;
  const importers::Source source{checkpoint.tensors(), scheme, name};
  const Part codes = source.find("weight");
  if (!codes) refuse("{} is missing", codes.name);
  require(codes, {codes->dtype}, 2);
  const Columns columns{columns_, "config.json says"};
  const bool is_fp8 = codes->dtype == DType::kE4M3;
  const bool is_nvfp4 = codes->dtype == DType::kUInt8;
  if ((is_fp8 || is_nvfp4) != factor.has_value()) {
    refuse("{} is {}, but its table has {} weight_scale or weight_scale_2", codes.name,
           to_string(codes->dtype), factor ? "a" : "no");
  }

  Module module{codes};
  if (is_fp8) {
    module.format = make_format(Fp8::kMode, 0, Fp8::kGroupSizes.front(), DType::kFloat32);
  } else if (is_nvfp4) {
    module.scales = require(source.find("weight_scale"), {DType::kE4M3}, 2);
    module.format = make_format(Nvfp4::kMode, 0, 0, DType::kE4M3);
  } else {
    module = importers::from_mlx(source);
    if (module.bias || module.global_scale || !module.column_order.empty())
      refuse("{} has more than weights and their groups' scales", name);
    module.format = importers::solve_format(module, config.format({&name, 1}, {}), columns);
  }
  const MatrixSpec spec{*module.format, 1, codes->shape[0], columns.count};

  Shard shard{rows_, {spec.format, {.global_scale = factor.value_or(1)}}};
  const std::array parts{module.weight, module.scales, module.offsets};
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const auto [member, row_bytes] = parts_of(spec)[i];
    const Part& part = parts[i];
    if (!part) continue;
    if (part->shape.rank() != 2 || part->shape[0] != spec.rows ||
        std::cmp_not_equal(part->bytes(), spec.rows * row_bytes)) {
      refuse("{} has shape {}: expected {} rows of {} bytes", part.name, to_string(part->shape),
             spec.rows, row_bytes);
    }
    attach(shard, {member, row_bytes}, checkpoint, part, access);
  }
  rows_ += spec.rows;
  shards_.push_back(shard);
}

void MappedTable::add_blocks(const Checkpoint& checkpoint, const std::string& name,
                             std::string_view type, Access access) {
  const Scheme scheme;
  const importers::Source source{checkpoint.tensors(), scheme, name};
  const Module module = importers::from_ggml(source);
  const Part blocks = source.find(type);
  if (module.bias || module.columns != columns_)
    refuse("{} has shape {}: expected rows of {} weights alone", blocks.name,
           to_string(blocks->shape), columns_);
  const ggml::Converter converter(type);
  Shard& shard = shards_.emplace_back(
      Shard{.first_row = 0, .table = {converter.format(), {}}, .converter = converter});
  attach(shard, {&StoredMatrix::codes, blocks->shape[1]}, checkpoint, blocks, access);
  rows_ = blocks->shape[0];
}

void MappedTable::attach(Shard& shard, const StoredPart& stored, const Checkpoint& checkpoint,
                         const Part& part, Access access) {
  const std::byte*& data = shard.table.stored.*stored.member;
  if (const std::optional<MappedFile> file = checkpoint.file_of(*part)) {
    if (access == Access::kRandom) file->expect_random_reads(part->data, part->bytes());
    data = importers::bytes_of(part);
    shard.parts.push_back({keep(*file), data, stored.row_bytes});
  } else {
    data = copies_.emplace_back(importers::host_bytes(part)).data();
  }
}

std::size_t MappedTable::keep(const MappedFile& file) {
  for (std::size_t index = 0; index < files_.size(); ++index) {
    if (files_[index].holds(file.bytes().data())) return index;
  }
  files_.push_back(file.kept_open());
  return files_.size() - 1;
}

const MappedTable::Shard& MappedTable::shard_of(std::int64_t row) const {
  return *std::prev(std::ranges::upper_bound(shards_, row, {}, &Shard::first_row));
}

void MappedTable::prefetch(std::int64_t row) const {
  const Shard& shard = shard_of(row);
  for (const auto& [file, data, row_bytes] : shard.parts)
    files_[file].prefetch(data + (row - shard.first_row) * row_bytes, row_bytes);
}

void MappedTable::read(std::int64_t row, DType dtype, void* rows, std::int64_t place) const {
  const int vectors = columns_ / Dequantize::kVector;
  const Shard& shard = shard_of(row);
  Dequantize table = shard.table;
  row -= shard.first_row;
  std::array<std::vector<std::byte>, 3> converted;
  if (const auto& converter = shard.converter) {
    const int count = columns_ / converter->type().weights;
    const std::byte* blocks =
        table.stored.codes + std::exchange(row, 0) * count * converter->type().bytes;
    for (std::size_t i = 0;
         const auto& [member, bytes] : parts_of({table.format, 1, 1, columns_})) {
      converted[i].resize(bytes);
      converter->write(i, blocks, count, converted[i].data());
      table.stored.*member = converted[i++].data();
    }
  }
  for (int vector = 0; vector < vectors; ++vector) {
    const std::int64_t index = row * vectors + vector;
    const auto values = visit_codec(table.format, [&]<class Codec>(Codec) {
      if constexpr (std::is_same_v<Codec, Fp8>) {
        Dequantize alone = table;
        alone.stored.codes += index * Dequantize::kVector;
        alone.stored.scales = reinterpret_cast<const std::byte*>(&kUnitScale);
        return alone.values<Codec>(0);
      } else {
        return table.values<Codec>(index);
      }
    });
    const std::int64_t at = (place * vectors + vector) * Dequantize::kVector;
    for (int j = 0; j < Dequantize::kVector; ++j) write_float(rows, dtype, at + j, values[j]);
  }
}

/// Prefetching costs more than reading a row that is in memory, so it waits for a slow row.
void MappedTable::read_few(std::span<const std::int64_t> indices, DType dtype, void* rows) const {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kDiskTime{20};
  bool has_prefetched = false;
  for (std::int64_t i = 0; i < std::ssize(indices); ++i) {
    const Clock::time_point start = Clock::now();
    read(indices[i], dtype, rows, i);
    if (has_prefetched || Clock::now() - start < kDiskTime) continue;
    for (const std::int64_t row : indices.subspan(i + 1)) prefetch(row);
    has_prefetched = true;
  }
}

void MappedTable::gather(std::span<const std::int64_t> indices, DType dtype, void* rows) const {
  constexpr std::size_t kFewRows = 64;
  std::set<std::size_t> files;
  for (const std::int64_t row : indices) {
    if (row < 0 || row >= rows_) refuse("the table has {} rows, and so no row {}", rows_, row);
    for (const MappedPart& part : shard_of(row).parts) files.insert(part.file);
  }
  if (indices.size() <= kFewRows) {
    read_few(indices, dtype, rows);
  } else {
    // Each row may wait for the disk, so a prompt's rows are read side by side.
#pragma omp parallel for num_threads(thread_count()) schedule(dynamic, 16)
    for (std::int64_t i = 0; i < std::ssize(indices); ++i) read(indices[i], dtype, rows, i);
  }
  for (const std::size_t index : files) files_[index].check_unchanged();
}

NgramTable::NgramTable(const Checkpoint& checkpoint, const std::string& name, const NgramSpec& spec,
                       MappedTable::Access access)
    : spec_(spec),
      multipliers_(read_constants(checkpoint.tensors(), name + kMultipliers, spec.longest)),
      head_sizes_(read_constants(checkpoint.tensors(), name + kHeadSizes, spec.heads())),
      head_offsets_(read_constants(checkpoint.tensors(), name + kHeadOffsets, spec.heads())),
      table_(checkpoint, name + std::string(kTable), spec.columns / spec.heads(), access) {
  const std::string table = name + std::string(kTable);
  for (const auto& [tensor, rank] : entries_under(checkpoint.catalog(), name)) {
    const bool is_constant = std::ranges::count(kConstants, tensor.substr(name.size())) > 0;
    if (!is_constant && !tensor.starts_with(table + "."))
      refuse("{} has no place beside an n-gram table", tensor);
  }
  std::int64_t used = 0;
  for (int head = 0; head < spec.heads(); ++head) {
    const std::int64_t size = head_sizes_[head];
    const std::int64_t offset = head_offsets_[head];
    if (size < 1 || offset < 0 || offset > table_.rows() - size) {
      refuse("{} has {} rows in {} parts, but its head {} needs {} from row {} on", table,
             table_.rows(), table_.shard_count(), head, size, offset);
    }
    used = std::max(used, offset + size);
  }
  // A row that one shard lacks would move all the later ones, and the padding would hide that.
  if (const std::int64_t padded = round_up(used, spec.row_multiple); table_.rows() != padded) {
    refuse("{} has {} rows, but its heads and make_ngram_vocab_size_divisible_by call for {}",
           table, table_.rows(), padded);
  }
}

std::int64_t NgramTable::row_of(std::span<const int> ids, int head) const {
  const int size = 2 + head / spec_.heads_per_size;
  std::uint64_t mixed = 0;
  bool has_ended = false;
  for (int back = 0; back < size; ++back) {
    const bool exists = back < std::ssize(ids) && !has_ended;
    const int id = exists ? ids[ids.size() - 1 - back] : spec_.end_token;
    // An end token still belongs to the n-grams that end with it.
    has_ended |= back > 0 && id == spec_.end_token;
    mixed ^= static_cast<std::uint64_t>(id) * static_cast<std::uint64_t>(multipliers_[back]);
  }
  const std::int64_t remainder = static_cast<std::int64_t>(mixed) % head_sizes_[head];
  return head_offsets_[head] + (remainder < 0 ? remainder + head_sizes_[head] : remainder);
}

void NgramTable::look_up(std::span<const int> ids, int first, DType dtype, void* rows) const {
  std::vector<std::int64_t> indices;
  for (std::size_t end = first + 1; end <= ids.size(); ++end) {
    for (int head = 0; head < spec_.heads(); ++head)
      indices.push_back(row_of(ids.first(end), head));
  }
  table_.gather(indices, dtype, rows);
}

}  // namespace switchglu
