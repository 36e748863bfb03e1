#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/module.h"
#include "formats/stored_layer.h"
#include "switchglu/load_options.h"

namespace switchglu {

/// Returns the prefixes of a checkpoint's layers of experts, in order. Refuses a checkpoint with
/// none.
std::vector<std::string> list_layers(const Checkpoint& checkpoint);

/// Finds the layer `prefix` and validates its shapes and types. The result points into `weights`'
/// memory, and validates an expert's values when that is read.
StoredGlu import_glu(const Weights& weights, std::string_view prefix, const LoadOptions& options);

/// Does the same, with what the checkpoint's configuration says wherever `options` is silent.
StoredGlu import_glu(const Checkpoint& checkpoint, std::string_view name,
                     const LoadOptions& options);

/// Validates the modules `names`, which are one expert or a layer of them.
StoredGlu import_glu(const Weights& weights, const LayerNames& names, const Config& config,
                     const LoadOptions& options);

/// Imports the module `name`, which is one matrix.
StoredProjection import_matrix(const Weights& weights, const Config& config,
                               const std::string& name, std::int64_t rows, const Columns& columns);

/// Reads the tensor `name`, which is `count` finite floats: a list, or in any of `shapes`.
std::vector<float> import_floats(const Weights& weights, const std::string& name,
                                 std::int64_t count, std::initializer_list<Shape> shapes = {});

/// Finds and validates the one stacked projection `name`.
StoredProjection import_projection(const Weights& weights, std::string_view name,
                                   const LoadOptions& options);

}  // namespace switchglu
