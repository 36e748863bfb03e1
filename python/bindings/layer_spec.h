#pragma once

#include <vector>

#include "formats/stored.h"

namespace switchglu::python {

/// A layer's shapes and formats, without its weights. See `StoredGlu::specs`.
struct LayerSpec {
  std::vector<GluSpec> banks;
};

}  // namespace switchglu::python
