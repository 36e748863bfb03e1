#pragma once

// What precedes a back end's GEMM on act-order weights: a gather of the input's columns. It takes
// the start of the workspace, and the back end gets the rest.

#include <cstddef>

#include "backend/linear.h"

namespace switchglu {

/// The room for `rows` of a projection's gathered input, or 0 if it needs no gather of its own.
std::size_t gathered_bytes(const MatrixSpec& spec, std::int64_t rows, DType dtype);

/// Launches the gathers that the weights need, and returns the call that reads their results.
Call with_gathered_input(const Backend& backend, const PackedMatrix& weights, const Call& call);
Call with_gathered_input(const Backend& backend, const PackedGlu& weights, const Call& call);

/// `Backend::run` and `Backend::workspace_bytes`, with the gather.
void run_linear(const Backend& backend, Linear linear);
std::size_t linear_workspace_bytes(const Backend& backend, const Linear& linear);

}  // namespace switchglu
