#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/importers/ggml.h"
#include "checkpoint/module.h"
#include "families/model_spec.h"
#include "formats/quantizer.h"
#include "formats/stored_layer.h"

namespace switchglu {

/// Returns whether a tensor holds rows or scales of an n-gram table. Its hash's constants do not.
bool is_in_ngram_table(std::string_view tensor);

/// The rows of an n-gram table, in any of its formats. It has tens of gigabytes, so it stays mapped
/// on the host whatever the model's device, and is never read whole.
class MappedTable {
 public:
  enum class Access : std::uint8_t { kRandom, kSequential };

  /// Reads the shapes of the module `name`, or of its shards. A table that is in no file is copied.
  MappedTable(const Checkpoint& checkpoint, const std::string& name, int columns, Access access);

  // A copy's shards would point into the original.
  MappedTable(const MappedTable&) = delete;
  MappedTable& operator=(const MappedTable&) = delete;
  MappedTable(MappedTable&&) = default;
  MappedTable& operator=(MappedTable&&) = default;
  ~MappedTable() = default;

  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] int columns() const { return columns_; }
  [[nodiscard]] std::size_t shard_count() const { return shards_.size(); }

  /// Writes the rows `indices` as `dtype`. Refuses a file that has been written to since it was
  /// opened.
  void gather(std::span<const std::int64_t> indices, DType dtype, void* rows) const;

 private:
  /// One of a shard's arrays that lies in a file.
  struct MappedPart {
    std::size_t file;  ///< in `files_`
    const std::byte* data;
    std::int64_t row_bytes;
  };
  struct Shard {
    std::int64_t first_row;
    Dequantize table;
    std::vector<MappedPart> parts = {};
    /// If set, the table's "codes" are ggml's blocks, which are converted as a row is read.
    std::optional<ggml::Converter> converter = {};
  };

  void add_shard(const Checkpoint& checkpoint, const std::string& name, std::optional<float> factor,
                 Access access);
  void add_blocks(const Checkpoint& checkpoint, const std::string& name, std::string_view type,
                  Access access);
  /// Points a member of the shard at a tensor in its file, or else at a copy.
  void attach(Shard& shard, const StoredPart& stored, const Checkpoint& checkpoint,
              const Part& part, Access access);
  /// Returns the index in `files_`, after appending the file if it is new.
  std::size_t keep(const MappedFile& file);
  [[nodiscard]] const Shard& shard_of(std::int64_t row) const;
  void prefetch(std::int64_t row) const;
  /// Writes a row as number `place` of `rows`.
  void read(std::int64_t row, DType dtype, void* rows, std::int64_t place) const;
  void read_few(std::span<const std::int64_t> indices, DType dtype, void* rows) const;

  int columns_;
  std::vector<Shard> shards_;
  std::vector<MappedFile> files_;
  std::int64_t rows_ = 0;
  std::vector<std::vector<std::byte>> copies_;
};

/// The embeddings of hashed n-grams, of which a token reads a few rows.
class NgramTable {
 public:
  /// Reads the hash's constants and the table's shapes under `name`.
  NgramTable(const Checkpoint& checkpoint, const std::string& name, const NgramSpec& spec,
             MappedTable::Access access = MappedTable::Access::kRandom);

  [[nodiscard]] const MappedTable& table() const { return table_; }

  /// Writes the embedding of each of a sequence's `ids` from `first` on, as rows of `dtype`.
  /// Refuses a file that has been written to since the model was loaded.
  void look_up(std::span<const int> ids, int first, DType dtype, void* rows) const;

 private:
  /// Returns the row that one head reads for the last of `ids`.
  [[nodiscard]] std::int64_t row_of(std::span<const int> ids, int head) const;

  NgramSpec spec_;
  std::vector<std::int64_t> multipliers_, head_sizes_, head_offsets_;
  MappedTable table_;
};

}  // namespace switchglu
