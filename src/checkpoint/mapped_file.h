#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

namespace switchglu {

/// A file's bytes, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  /// Throws `FileNotFound`, and refuses what is not a readable, regular file.
  explicit MappedFile(const std::filesystem::path& path);

  [[nodiscard]] std::string_view bytes() const { return bytes_; }
  /// Takes its pages out of the process's resident memory, until they are read again.
  void release() const;

 private:
  std::shared_ptr<void> mapping_;
  std::string_view bytes_;
};

}  // namespace switchglu
