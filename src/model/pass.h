#pragma once

#include <cstddef>

#include "backend/linear.h"
#include "model/network.h"
#include "model/profiler.h"
#include "model/step.h"

namespace switchglu::model {

/// The arrays that a pass works in, for steps up to some size.
struct Activations {
  /// With a null buffer it only finds the size.
  Activations(void* buffer, const Network& network, const StepSize& most, const Options& options);

  float* residual;
  void* normed;     ///< the input of a layer's half, or of the head
  void* term;       ///< what that half adds
  void* projected;  ///< queries, keys and values; later, attention's result
  void* queries;
  float* logits;
  Context workspace;
  std::size_t bytes;
};

/// Enqueues one step's operators: the model itself.
struct Pass {
  const Network& network;
  const Options& options;
  const Activations& arrays;
  std::byte* cache;  ///< a layer after another
  std::size_t layer_cache_bytes;
  const Rotation::Turn* turns;
  Step step;
  int* drawn;
  Stream& stream;
  Profiler& profiler;

  void run() const;

 private:
  [[nodiscard]] Norm norm(const float* weights) const;
  [[nodiscard]] Linear linear(const PackedMatrix& weights, const void* x, void* y,
                              const PackedMatrix* next = nullptr) const;
  void attend(int index) const;
  void run_block(int index) const;
  void compute_logits() const;
  void sample() const;
};

}  // namespace switchglu::model
