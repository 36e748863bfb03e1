#pragma once

// What the sort makes of a routing. A *job* is as many pairs of one expert, or of none, as a block
// multiplies at once.

#include <cstdint>

namespace switchglu::cuda {

inline constexpr int kBandJobs = 8;

/// Some jobs of one expert that run side by side, so that they share its weights in the L2 cache.
struct alignas(16) Band {
  int expert;
  int first;  ///< in `Schedule::pairs`
  int count;  ///< of pairs
  std::uint16_t first_job;
  std::uint8_t jobs;
  std::uint8_t job_tokens;  ///< in all but the last job
};

struct alignas(8) ScoredPair {
  int pair;
  float score;  ///< 0 where the pair has no expert
};

struct Schedule {
  ScoredPair* pairs = nullptr;  ///< sorted by expert
  Band* bands = nullptr;        ///< for each job, the one that it is in
  int* job_count = nullptr;
};

}  // namespace switchglu::cuda
