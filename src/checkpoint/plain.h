#pragma once

// A checkpoint, but for its experts, as if it had never been quantized. It serves those who take a
// model elsewhere: to transformers, or to another format.

#include <functional>
#include <map>
#include <string>
#include <variant>

#include "checkpoint/checkpoint.h"
#include "checkpoint/projection.h"

namespace switchglu {

/// The weight of a quantized module.
struct PlainMatrix {
  Projection projection;
  MatrixSpec spec;
  bool is_stacked;
};

using PlainTensors = std::map<std::string, std::variant<TensorView, PlainMatrix>, std::less<>>;

/// A quantized module leaves only `NAME.weight` and any `NAME.bias`. An n-gram table is left out,
/// since it is too large to be read whole: see `MappedTable`. Reads next to no data. A GGUF file's
/// rows keep their own order.
PlainTensors plain_tensors(const Checkpoint& checkpoint);

}  // namespace switchglu
