#pragma once

#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/names.h"
#include "checkpoint/safetensors.h"

namespace switchglu {

/// A checkpoint's tensors, mapped into memory for as long as it lives. Opening one reads only its
/// headers and configuration.
class Checkpoint {
 public:
  /// `path` is a folder, its index, one .safetensors file, or any part of a GGUF file.
  explicit Checkpoint(const std::filesystem::path& path);
  /// Over tensors that outlive it.
  Checkpoint(Weights tensors, Config config);

  // A copy's catalog would point into the original.
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;
  Checkpoint(Checkpoint&&) = default;
  Checkpoint& operator=(Checkpoint&&) = default;
  ~Checkpoint() = default;

  [[nodiscard]] const Weights& tensors() const { return tensors_; }
  /// Those, and the tensors of a type or rank that the library does not have.
  [[nodiscard]] const Catalog& catalog() const { return catalog_; }
  /// Returns the first file's `__metadata__`, such as `metadata()["dtype"].string()`.
  [[nodiscard]] const Json& metadata() const { return metadata_; }
  [[nodiscard]] const Config& config() const { return config_; }
  /// Another JSON file in its folder, or an absent value.
  [[nodiscard]] Json sidecar(std::string_view name) const;

  /// Returns the name here of a GGUF file's "blk.N": of its experts, or of their block with the
  /// router. Any other prefix is its own name.
  [[nodiscard]] std::string module_of(std::string_view prefix, bool is_block) const;

  /// Refuses a tensor under `prefix` that `tensors` lacks, though a file or the index lists it.
  void check_readable(std::string_view prefix) const;

  /// Returns false for a caller's tensors.
  [[nodiscard]] bool has_files() const { return !files_.empty(); }
  /// Returns the file that holds a tensor, which keeps it mapped. A caller's tensors have none.
  [[nodiscard]] std::optional<MappedFile> file_of(const TensorView& tensor) const {
    for (const MappedFile& file : files_) {
      if (file.holds(tensor.data)) return file;
    }
    return std::nullopt;
  }

  /// Drops all but one module's tensors, and keeps their files for a reader that outlasts loading.
  /// See `MappedFile::kept_open`.
  void keep_only(std::string_view module);

  /// See `MappedFile::release`.
  void release() const {
    for (const MappedFile& file : files_) file.release();
  }

  /// Refuses a checkpoint whose files have changed since it was opened.
  void check_unchanged() const {
    for (const MappedFile& file : files_) file.check_unchanged();
  }

  /// Returns `read()`, which reads tensors, unless the files changed before it ended. That refusal
  /// also replaces any error that the changed bytes caused.
  template <class Read>
  [[nodiscard]] auto read_consistently(const Read& read) const {
    try {
      auto result = read();
      check_unchanged();
      return result;
    } catch (...) {
      check_unchanged();
      throw;
    }
  }

 private:
  void add_indexed(const std::filesystem::path& index, bool may_be_stale);
  void add(Safetensors shard, const std::filesystem::path& path);
  /// Moves the entries out of both maps.
  void add(Weights& tensors, ForeignTensors& foreign, const std::filesystem::path& path);
  void open_gguf(const std::filesystem::path& path);
  [[nodiscard]] Json quantizer_settings() const;

  std::optional<std::filesystem::path> folder_;
  std::vector<MappedFile> files_;
  std::vector<std::vector<std::byte>> copies_;  ///< the data of any tensors that no file holds
  Weights tensors_;
  ForeignTensors foreign_;
  /// The tensors that the index lists and no shard has, each with its refusal.
  std::map<std::string, std::string, std::less<>> absent_;
  Catalog catalog_;
  Json metadata_;
  Config config_;
};

}  // namespace switchglu
