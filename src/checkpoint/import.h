#pragma once

#include <filesystem>
#include <string_view>

#include "formats/stored.h"
#include "switchglu/load_options.h"

namespace switchglu {

/// Finds and validates the layer `prefix`. The result points into `weights`' memory.
StoredGlu import_glu(const Weights& weights, std::string_view prefix, const LoadOptions& options);

/// Likewise for the one projection `name`.
StoredProjection import_projection(const Weights& weights, std::string_view name,
                                   const LoadOptions& options);

}  // namespace switchglu
