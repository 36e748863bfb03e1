// The table is the module `ngram_embedding`, or its shards `ngram_embedding.shard_N`:
//
//     floats   weight
//     MLX      weight, scales and any biases, in any of its formats
//     FP8      weight in E4M3, times the whole table's one `weight_scale`
//     NVFP4    weight and weight_scale, times the whole table's one `weight_scale_2`

#include "checkpoint/ngram_table.h"

#include <algorithm>
#include <array>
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

std::vector<std::int64_t> read_constants(const Weights& weights, const std::string& name,
                                         std::int64_t count) {
  const Part part = require(importers::find_part(weights, name), {DType::kInt64}, 1);
  if (part->shape[0] != count)
    refuse("{} has {} values, but config.json calls for {}", name, part->shape[0], count);
  return download<std::int64_t>(part->device, part->data, count);
}

}  // namespace

NgramTable::NgramTable(const Checkpoint& checkpoint, const std::string& name, const NgramSpec& spec)
    : spec_(spec) {
  const Weights& weights = checkpoint.tensors();
  multipliers_ = read_constants(weights, name + ".layer_multipliers", spec.longest);
  head_sizes_ = read_constants(weights, name + ".ngram_heads_vocab_sizes", spec.heads());
  head_offsets_ = read_constants(weights, name + ".ngram_heads_offsets", spec.heads());

  const std::string table = name + ".ngram_embedding";
  std::optional<float> factor;
  for (const std::string& scale : {table + ".weight_scale", table + ".weight_scale_2"}) {
    if (weights.contains(scale)) factor = import_floats(weights, scale, 1, {{1}, {}}).front();
  }
  if (weights.contains(table + ".weight")) {
    add_shard(checkpoint, table, factor);
  } else {
    const auto shard = [&](std::size_t number) {
      return fmt::format("{}.shard_{}", table, number);
    };
    do {
      add_shard(checkpoint, shard(shards_.size()), factor);
    } while (weights.contains(shard(shards_.size()) + ".weight"));
  }
  for (int head = 0; head < spec.heads(); ++head) {
    const std::int64_t size = head_sizes_[head];
    const std::int64_t offset = head_offsets_[head];
    if (size < 1 || offset < 0 || offset > rows_ - size) {
      refuse("{} has {} rows in {} parts, but its head {} needs {} from row {} on", table, rows_,
             shards_.size(), head, size, offset);
    }
  }
}

void NgramTable::add_shard(const Checkpoint& checkpoint, const std::string& name,
                           std::optional<float> factor) {
  const Config& config = checkpoint.config();
  const Scheme scheme;
  const importers::Source source{checkpoint.tensors(), scheme, name};
  const Part codes = source.find("weight");
  if (!codes) refuse("{} is missing", codes.name);
  require(codes, {codes->dtype}, 2);
  const Columns columns{spec_.columns / spec_.heads(), "config.json says"};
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
    shard.table.stored.*member = importers::bytes_of(part);
    if (const std::optional<MappedFile> file = checkpoint.file_of(*part)) {
      file->expect_random_reads(part->data, part->bytes());
      if (shard.files.empty() || !shard.files.back().holds(part->data))
        shard.files.push_back(*file);
    } else {
      shard.table.stored.*member = copies_.emplace_back(importers::host_bytes(part)).data();
    }
  }
  rows_ += spec.rows;
  shards_.push_back(shard);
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

const NgramTable::Shard& NgramTable::shard_of(std::int64_t row) const {
  return *std::prev(std::ranges::upper_bound(shards_, row, {}, &Shard::first_row));
}

void NgramTable::look_up(std::span<const int> ids, int first, DType dtype, void* rows) const {
  const int heads = spec_.heads();
  const int vectors = spec_.columns / heads / Dequantize::kVector;
  const int count = (static_cast<int>(ids.size()) - first) * heads;
  std::vector<const Shard*> touched(count);
  // Each row may wait for the disk, so a prompt's rows are read side by side.
#pragma omp parallel for num_threads(thread_count()) schedule(dynamic, 16) if (count > 4 * heads)
  for (int i = 0; i < count; ++i) {
    const std::int64_t row = row_of(ids.first(first + i / heads + 1), i % heads);
    const Shard& shard = *(touched[i] = &shard_of(row));
    const Dequantize& table = shard.table;
    for (int vector = 0; vector < vectors; ++vector) {
      const std::int64_t index = (row - shard.first_row) * vectors + vector;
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
      const std::int64_t at = (std::int64_t{i} * vectors + vector) * Dequantize::kVector;
      for (int j = 0; j < Dequantize::kVector; ++j) write_float(rows, dtype, at + j, values[j]);
    }
  }
  std::ranges::sort(touched);
  touched.erase(std::ranges::unique(touched).begin(), touched.end());
  for (const Shard* shard : touched) {
    for (const MappedFile& file : shard->files) file.check_unchanged();
  }
}

}  // namespace switchglu
