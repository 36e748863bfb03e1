#pragma once

// How a call divides the caller's workspace.

#include <cstddef>

#include "core/arena.h"
#include "cuda/cost_model.h"

namespace switchglu::cuda {

/// What the sort writes: the schedule, and counters that it clears.
struct Ledger {
  Ledger(Arena& arena, int pairs);

  Schedule schedule;
  int* queues;  ///< the head of each launch's
  int* progress;
  /// From `queues` on. Whatever else should start at zero may follow, and add itself.
  std::size_t zero_bytes;
};

struct GluWorkspace {
  /// With a null buffer it only finds the size.
  GluWorkspace(void* buffer, const GluSpec& spec, const Problem& problem, KernelKind kind);

  Arena arena;
  Ledger ledger;
  Hidden hidden;
  DType result_type;
  Hidden results;  ///< each pair's row, before the sum
  float* gate = nullptr;
  float* up = nullptr;
};

std::size_t workspace_bytes(const GluSpec& spec, const Problem& problem, KernelKind kind);
std::size_t workspace_bytes(const MatrixSpec& spec, const Problem& problem);

}  // namespace switchglu::cuda
