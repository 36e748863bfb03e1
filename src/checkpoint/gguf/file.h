#pragma once

// The GGUF container: a header of typed metadata and of tensors' places, and then their data.

#include <nlohmann/json.hpp>

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/mapped_file.h"
#include "switchglu/tensor.h"

namespace switchglu::gguf {

inline constexpr std::size_t kMaxHeaderBytes = std::size_t{256} << 20;
/// Of keys, of tensors, and of all the arrays' elements together.
inline constexpr std::uint64_t kMaxKeys = 1 << 16, kMaxTensors = 1 << 18, kMaxElements = 1 << 22;

struct Tensor {
  std::string type;  ///< as llama.cpp spells it
  int rank = 0;
  std::int64_t outermost = 0;  ///< extent, which for a matrix is its rows
  /// Floats, or each row's blocks as bytes. A type that nothing here knows has no view.
  std::optional<TensorView> view = {};
};

/// One file, or all the parts of a split one.
struct Files {
  /// Reads only the headers, and checks that every tensor lies inside its file. `path` may be any
  /// of the parts.
  explicit Files(const std::filesystem::path& path);

  std::string name;  ///< for messages
  std::vector<MappedFile> parts;
  nlohmann::json metadata;  ///< the first part's
  std::map<std::string, Tensor, std::less<>> tensors;
};

}  // namespace switchglu::gguf
