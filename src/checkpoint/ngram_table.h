#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "families/model_spec.h"
#include "formats/quantizer.h"

namespace switchglu {

/// The embeddings of hashed n-grams. The table has tens of gigabytes, of which a token reads a few
/// rows. So it stays mapped on the host whatever the model's device, and is never read whole.
class NgramTable {
 public:
  /// Reads the hash's constants and the table's shapes under `name`. A table that is in no file is
  /// copied.
  NgramTable(const Checkpoint& checkpoint, const std::string& name, const NgramSpec& spec);

  /// Writes the embedding of each of a sequence's `ids` from `first` on, as rows of `dtype`.
  /// Refuses a file that has changed since the model was loaded.
  void look_up(std::span<const int> ids, int first, DType dtype, void* rows) const;

 private:
  struct Shard {
    std::int64_t first_row;
    Dequantize table;
    std::vector<MappedFile> files = {};
  };

  void add_shard(const Checkpoint& checkpoint, const std::string& name,
                 std::optional<float> factor);
  /// Returns the row that one head reads for the last of `ids`.
  [[nodiscard]] std::int64_t row_of(std::span<const int> ids, int head) const;
  [[nodiscard]] const Shard& shard_of(std::int64_t row) const;

  NgramSpec spec_;
  std::vector<std::int64_t> multipliers_, head_sizes_, head_offsets_;
  std::vector<Shard> shards_;
  std::int64_t rows_ = 0;
  std::vector<std::vector<std::byte>> copies_;
};

}  // namespace switchglu
