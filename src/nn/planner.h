#pragma once

// The planner: a pure function of the shapes, the options and the device, which chooses a call's
// path, its kernel and its chunks.

#include <cstdint>
#include <string>

#include "ops/backend.h"

namespace switchglu::nn {

/// The part of a call that planning reads. Unlike a chunk, it may have any number of tokens.
struct CallShape {
  std::int64_t tokens = 0;
  std::int64_t top_k = 0;
  DType dtype = DType::kFloat32;
  int mapped_experts = 0;  ///< the size of any `expert_map`, which never enlarges the workspace
};

/// These refuse a call past the limits.
CallPlan plan_call(const GluSpec& spec, const CallShape& shape, Device device,
                   const OpContext& context);
CallPlan plan_call(const MatrixSpec& spec, const CallShape& shape, Device device,
                   const OpContext& context);

/// Says why the fused path was taken or declined.
std::string explain_path(const GluSpec& spec, const Options& options);
/// Returns the plan in words.
Plan explain(const CallPlan& plan, std::int64_t tokens, std::string_view why_this_path);
/// Prints SWITCHGLU_TRACE's line.
void trace(const Plan& plan, const CallShape& shape, Device device);

/// Returns the room for `rows` of a projection's gathered input, or 0 if it needs no gather of its
/// own.
std::size_t gathered_bytes(const MatrixSpec& spec, std::int64_t rows, DType dtype);

}  // namespace switchglu::nn
