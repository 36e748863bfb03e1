#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace switchglu {

inline constexpr std::int64_t kMaxExperts = 4096;
inline constexpr int kMaxTopK = 32;
/// The most rows or columns that an expert's matrix may have.
inline constexpr std::int64_t kMaxWidth = std::int64_t{1} << 18;

enum class Path : std::uint8_t {
  kFused,      ///< gate, up and activation in one pass; down and the weighted sum in another
  kGatherQmm,  ///< three grouped GEMMs, with the activation and the sum as passes of their own
};

/// "fused" or "gather_qmm".
std::string_view to_string(Path path);

/// CPU instruction sets, from the narrowest.
enum class Isa : std::uint8_t { kPortable, kNeon, kAvx2, kAvx512, kAmx };

/// "portable", "neon", "avx2", "avx512" or "amx".
std::string_view to_string(Isa isa);

/// What steers the choice of path. A call and its plan must be given the same options.
struct Options {
  bool fused = true;                               ///< SWITCHGLU_FUSED
  std::optional<std::int64_t> fused_max_dff = {};  ///< SWITCHGLU_FUSED_MAX_DFF
  std::optional<Isa> max_isa = {};                 ///< SWITCHGLU_ISA
  bool trace = false;                              ///< SWITCHGLU_TRACE
  bool profile = false;                            ///< SWITCHGLU_PROFILE; only models heed it
  /// SWITCHGLU_WGMMA. Without it, Hopper runs the experts as a card with `mma.sync` and 99 KB
  /// would.
  bool wgmma = true;
  /// SWITCHGLU_DRAFT_COST: the time of a drafted token, in percent of a plain token's. Only models
  /// heed it. Unset, it is estimated for the device and the batch.
  std::optional<std::int64_t> draft_cost = {};
  bool mtp = true;  ///< SWITCHGLU_MTP. Without it, every model drafts by prompt lookup.
  /// SWITCHGLU_RUN_AHEAD: whether a decoding step starts the next one's forward pass. Unset, it
  /// does on a GPU.
  std::optional<bool> runs_ahead = {};
  /// SWITCHGLU_PERSISTENT. Without it, a model's GEMVs each have a launch on Hopper too.
  bool persistent = true;
  /// SWITCHGLU_EXPERT_CACHE: a model that loads with this keeps its experts in host memory even if
  /// they fit, and caches at most this percentage of them.
  std::optional<std::int64_t> expert_cache = {};
  /// SWITCHGLU_FETCH_COST: the time to fetch an expert, in percent of the CPU's time to read it.
  /// Unset, it is estimated from the link and the number of threads.
  std::optional<std::int64_t> fetch_cost = {};

  /// The variables as they are now. Refuses a value that it cannot read.
  static Options from_environment();
};

/// A GPU's cache of the experts that are in host memory.
struct ExpertCacheUsage {
  std::int64_t experts = 0;  ///< of all the layers together
  std::int64_t slots = 0;    ///< each of which holds one
  std::size_t bytes = 0;     ///< of the slots, and of the memory into which prompts prefetch
  // These count the (token, expert) pairs of short calls so far, by where they ran.
  std::int64_t hits = 0, fetched = 0, on_cpu = 0;
};

/// What a call will do, and why.
struct Plan {
  Path path = Path::kFused;
  std::string kernel;
  std::string reason;
  /// Never less than for fewer tokens or a narrower type, so the largest call's size serves all.
  std::size_t workspace_bytes = 0;
};

/// What the caller lends to one call.
struct Context {
  /// On the layer's device, aligned to `kAlignment`. It may hold anything; calls that may overlap
  /// in time each need their own.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  /// A `cudaStream_t`. A CPU layer ignores it and has finished when it returns.
  void* stream = nullptr;
  /// If it is set, the call ignores `workspace`, and asks this for the bytes that its plan needs. A
  /// caller with a caching allocator then has no need to call `plan` first.
  std::function<void*(std::size_t bytes)> get_workspace = {};
};

}  // namespace switchglu
