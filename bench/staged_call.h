#pragma once

#include <optional>

#include "bench/array.h"
#include "bench/batch.h"
#include "switchglu/switch_glu.h"

namespace switchglu::bench {

/// How a batch is laid out in memory.
struct Staging {
  DType id_type = DType::kInt32;
  DType score_type = DType::kFloat32;
  std::size_t skew = 0;  ///< of x and y; see `Array`
};

/// A batch on a layer's device, with room for its result and its workspace.
struct StagedCall {
  StagedCall(const SwitchGLU& layer, const Batch& batch, const Options& call_options,
             const Staging& staging = {});

  /// `layer` has the shape and formats of the one that the call was staged for.
  void run(const SwitchGLU& layer, void* stream = nullptr) const { run(layer, ids, stream); }
  void run(const SwitchGLU& layer, const Array& other_ids, void* stream) const;

  Options options;
  Plan plan;
  Array x, ids;
  std::optional<Array> scores;
  Array y, workspace;
};

}  // namespace switchglu::bench
