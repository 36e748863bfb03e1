#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include "checkpoint/mapped_file.h"
#include "core/json.h"
#include "switchglu/load_options.h"

namespace switchglu {

/// A tensor that no `TensorView` can describe. It matters only to the layer that it belongs to.
struct ForeignTensor {
  std::string dtype;  ///< as the file spells it
  int rank = 0;
};

using ForeignTensors = std::map<std::string, ForeignTensor, std::less<>>;

/// One .safetensors file: the header's length in 8 bytes, a JSON header, then the tensors' data.
struct Safetensors {
  /// Reads only the header, and checks that every tensor lies inside the file.
  explicit Safetensors(const std::filesystem::path& path);

  MappedFile file;
  Weights tensors;  ///< pointing into `file`
  ForeignTensors foreign;
  Json metadata;  ///< an object of strings, or absent
};

}  // namespace switchglu
