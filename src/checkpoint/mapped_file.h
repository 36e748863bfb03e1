#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string_view>

namespace switchglu {

/// A file's bytes, mapped read-only. Copies share the mapping.
///
/// If another program changes the file, the bytes change too, and truncated ones read as zeros. So
/// a reader calls `check_unchanged` after its last read.
class MappedFile {
 public:
  /// Throws `FileNotFound`, and refuses what is not a readable, regular file.
  explicit MappedFile(const std::filesystem::path& path);

  [[nodiscard]] std::string_view bytes() const { return bytes_; }
  [[nodiscard]] bool holds(const void* byte) const {
    return std::less_equal<>()(bytes_.data(), byte) &&
           std::less<>()(byte, bytes_.data() + bytes_.size());
  }
  /// Says that some of its bytes will be read at random, so that the system does not read ahead.
  void expect_random_reads(const void* first, std::size_t count) const;
  /// Starts to read some of its bytes from the disk, and does not wait for them.
  void prefetch(const void* first, std::size_t count) const;
  /// Takes its pages out of the process's resident memory, until they are read again.
  void release() const;
  /// Refuses a file that was written to, replaced or removed since it was mapped.
  void check_unchanged() const;
  /// Returns a copy for a reader that outlasts loading. It refuses only a file that was written to,
  /// since the mapping survives whatever happens to the file's name, owner or mode.
  [[nodiscard]] MappedFile kept_open() const;

 private:
  class Descriptor;
  struct Mapping;

  std::shared_ptr<const Mapping> mapping_;
  std::shared_ptr<const Descriptor> kept_;
  std::string_view bytes_;
};

}  // namespace switchglu
