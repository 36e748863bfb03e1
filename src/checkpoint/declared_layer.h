#pragma once

#include "formats/matrix.h"
#include "switchglu/switch_glu.h"

namespace switchglu {

/// Returns what a layer of `shape` would be in each format that `options` declares, or unquantized
/// as `dtype` without one. Refuses whatever importing such a layer would, but for its values.
std::vector<GluSpec> declared_specs(const LayerShape& shape, DType dtype,
                                    const LoadOptions& options);

}  // namespace switchglu
