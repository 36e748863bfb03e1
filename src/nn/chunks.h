#pragma once

// Running a planned call, chunk by chunk. Act-order weights need their input's columns gathered
// first. That takes the start of the workspace, and the back end gets the rest.

#include "nn/planner.h"

namespace switchglu::nn {

/// Returns the chunk of a call with `count` tokens from `first` on. x has `inputs` columns, and y
/// has `outputs`.
ExpertCall chunk_of(ExpertCall call, std::int64_t first, std::int64_t count, std::int64_t inputs,
                    std::int64_t outputs);

// These run one chunk, after any gather that act-order needs.
void run_chunk(const Backend& backend, const ExpertBank& weights, ExpertCall call,
               const CallPlan& plan, OpContext context);
void run_chunk(const Backend& backend, const PackedMatrix& weights, ExpertCall call,
               const CallPlan& plan, OpContext context);
void run_gemm(const Backend& backend, Gemm gemm, OpContext context);
std::size_t gemm_workspace_bytes(const Backend& backend, const Gemm& gemm);

}  // namespace switchglu::nn
