#pragma once

#include <span>

#include "backend/routing.h"
#include "core/arena.h"
#include "cpu/kernels.h"

namespace switchglu::cpu {

/// Pairs that go to the same expert.
struct Batch {
  int expert;
  int first;  ///< its place among the sorted pairs
  int count;
  const int* pairs;
};

/// A call's pairs, sorted by expert and then by number, and cut into batches. Pairs without an
/// expert, and experts without a pair, appear in none.
class Batches {
 public:
  Batches(Arena& arena, int pairs, int experts);

  void sort(const Routing& routing);

  [[nodiscard]] std::span<const Batch> all() const { return {batches_, count_}; }
  /// Where a pair that has an expert is among the sorted ones.
  [[nodiscard]] int place_of(int pair) const { return places_[pair]; }

 private:
  int* next_place_;  ///< for each expert
  int* places_;
  int* sorted_;
  Batch* batches_;
  std::size_t count_ = 0;
};

}  // namespace switchglu::cpu
