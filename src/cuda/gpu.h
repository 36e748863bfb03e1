#pragma once

// A card and a launch, described without CUDA's headers so that the heuristics build anywhere.

namespace switchglu::cuda {

inline constexpr int kWarpSize = 32;

/// What the heuristics know of a card.
struct Gpu {
  int sm_count = 0;
  double bandwidth = 0;    ///< of its memory, in bytes a second
  double clock = 0;        ///< in cycles a second
  int shared_bytes = 0;    ///< the most shared memory that one block may have
  bool has_pdl = false;    ///< whether this build's kernels run as Hopper code here
  bool has_wgmma = false;  ///< in the card and in this build
};

struct Dim3 {
  int x = 1, y = 1, z = 1;
};

struct Grid {
  Dim3 blocks;
  Dim3 threads;
  int shared_bytes = 0;    ///< dynamic
  int cluster_blocks = 1;  ///< along x; more than one needs Hopper
};

/// Every kernel takes one struct.
template <class Params>
using KernelFn = void (*)(Params);

}  // namespace switchglu::cuda
