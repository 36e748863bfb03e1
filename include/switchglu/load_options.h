#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "switchglu/activation.h"
#include "switchglu/device.h"
#include "switchglu/tensor.h"

namespace switchglu {

/// Tensors under their checkpoint names, at any alignment. They may be on the host or, once all
/// work on them has finished, on a GPU. A layer keeps its own repacked copy, so they need only
/// outlive the call that loads them.
using Weights = std::map<std::string, TensorView, std::less<>>;

/// Such tensors with their memory. Copies share it.
struct OwnedWeights {
  Weights tensors;
  std::vector<std::shared_ptr<void>> memory;
};

/// Experts `first` up to, and without, `end`.
struct ExpertRange {
  std::int64_t first = 0;
  std::int64_t end = 0;
};

/// What is left unset comes from the checkpoint's configuration, or else from the tensors' shapes.
struct LoadOptions {
  Device device = {};

  // These three describe the weights as they are stored. Loading does not quantize.
  std::optional<std::string> mode = {};  ///< "affine", "mxfp4", "mxfp8", "nvfp4", "fp8" or "none"
  std::optional<int> group_size = {};
  std::optional<int> bits = {};  ///< must be valid for the mode, but the shapes have the last word

  std::optional<Activation::Kind> activation = {};
  std::optional<float> swiglu_alpha = {};
  std::optional<float> swiglu_limit = {};

  /// Makes a token's result independent, bit for bit, of the other tokens and their number.
  bool batch_invariant = false;

  /// Supplies the one buffer for the repacked weights: on `device`, aligned to `kAlignment`.
  std::function<std::shared_ptr<void>(std::size_t bytes)> allocate = {};

  /// Loads only these, and reads no others' bytes. They are then numbered from 0. Not for a block.
  std::optional<ExpertRange> experts = {};

  /// With 8, the experts quantize their activations in calls where that is quicker. `plan` says
  /// when.
  std::optional<int> act_bits = {};

  /// The JSON text of a Hugging Face `quantization_config`, which takes the place of config.json's.
  std::optional<std::string> quantization_config = {};

  /// Whether the rows of a fused `gate_up` alternate, rather than gate filling the first half.
  std::optional<bool> interleaved = {};

  /// Keeps the experts in host memory, and caches so many of them on the device. Only a `SwitchGLU`
  /// takes this, and not with `allocate`.
  std::optional<int> cached_experts = {};
};

}  // namespace switchglu
