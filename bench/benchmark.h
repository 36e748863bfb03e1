#pragma once

// Times both paths of a layer beside the floor, on cold weights. docs/performance.md has the
// method.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "formats/stored_layer.h"
#include "switchglu/switch_glu.h"

namespace switchglu::bench {

inline constexpr std::int64_t kMaxTokens = 1 << 17;

struct Subject {
  /// What the float64 reference reads.
  StoredGlu stored;
  /// Loads those weights, given only a device, an allocator, `batch_invariant` and `act_bits` in
  /// `placement`. It is called for as many copies as it takes to keep them out of the caches.
  std::function<SwitchGLU(const LoadOptions& placement)> load;
};

struct Settings {
  Device device;
  DType dtype = DType::kBFloat16;
  std::int64_t top_k = 0;
  /// Sends every token to the same `top_k` experts, rather than to uniformly random ones.
  bool skewed = false;
  /// Loads the layer so that a token's bits do not depend on the other tokens.
  bool batch_invariant = false;
  std::optional<int> act_bits = {};
};

/// One path at one token count.
struct Measurement {
  Plan plan;
  double seconds = 0;  ///< the median of a whole call
  double spread = 0;   ///< the interquartile range over the median
  double error = 0;    ///< relative L2 against float64, over the first and last tokens
};

struct Comparison {
  double weight_bytes = 0;  ///< of the experts that a call touches, on average
  double read_seconds = 0;  ///< to only read as many
  /// For the call's arithmetic at the dense rate. A GPU's needs cuBLAS to be installed.
  std::optional<double> compute_seconds;
  /// The planned path, then the unfused one if that is another.
  std::vector<Measurement> paths;

  [[nodiscard]] double floor_seconds() const;
};

class Benchmark {
 public:
  /// Loads the copies and measures the dense rate. The subject's memory must outlive this.
  Benchmark(Subject subject, const Settings& settings);

  [[nodiscard]] Comparison measure(std::int64_t tokens) const;

 private:
  struct Copy {
    SwitchGLU layer;
    const std::byte* weights;
  };

  [[nodiscard]] const Copy& copy_for(std::size_t call) const;

  Subject subject_;
  Settings settings_;
  std::vector<Copy> copies_;
  std::optional<double> flop_rate_;
};

}  // namespace switchglu::bench
