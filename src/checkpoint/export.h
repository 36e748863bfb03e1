#pragma once

// The inverse of importing: stored weights as tensors under a checkpoint's names, which the
// importers read back exactly. docs/checkpoints.md has the layout.

#include "checkpoint/import_block.h"
#include "formats/stored_layer.h"
#include "switchglu/load_options.h"

namespace switchglu {

/// Stacks the experts of a layer of one bank. Any other layer gets a module for each expert.
OwnedWeights export_glu(const StoredGlu& layer, Device device);

OwnedWeights export_block(const StoredBlock& block, Device device);

}  // namespace switchglu
