#pragma once

// The one place that decides how a call runs. Everything here is a pure function of its arguments.

#include <cstdint>

#include "backend/backend.h"
#include "switchglu/plan.h"

namespace switchglu {

struct Request {
  std::int64_t tokens = 0;
  std::int64_t top_k = 0;
  DType dtype = DType::kFloat32;
  Device device;
  bool batch_invariant = false;
  Options options;
};

/// A plan without its prose, so that a call can make one without allocating.
struct Choice {
  Path path = Path::kFused;
  Kernel kernel;
  int chunk_tokens = 0;
};

/// Refuses a request past the limits.
Choice choose(const GluSpec& spec, const Request& request);
Choice choose(const MatrixSpec& spec, const Request& request);

/// `choose`, with its reasons.
Plan plan(const GluSpec& spec, const Request& request);
Plan plan(const MatrixSpec& spec, const Request& request);

}  // namespace switchglu
