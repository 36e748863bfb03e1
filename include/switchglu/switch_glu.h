#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "switchglu/activation.h"
#include "switchglu/error.h"
#include "switchglu/load_options.h"
#include "switchglu/plan.h"
#include "switchglu/tensor.h"

namespace switchglu {

/// Comparable and hashable numbers, whose meaning is private to a release.
using Descriptor = std::vector<std::int64_t>;

/// The sizes of a layer, and the number of experts that its calls give to a token.
struct LayerShape {
  std::int64_t num_experts = 0;
  std::int64_t hidden_size = 0;
  std::int64_t intermediate_size = 0;
  int top_k = 1;
};

struct Verdict {
  bool ok = false;
  std::string reason;

  explicit operator bool() const { return ok; }
};

/// The routed experts of one Mixture-of-Experts layer:
///
///     y[t] = sum over j of scores[t, j] * down_e(activation(gate_e(x[t]), up_e(x[t]))),
///     where e = indices[t, j]
///
/// Only `update` changes a layer. Copies share its weights, and any number of threads and streams
/// may call it at once.
///
/// A layer with `cached_experts` is the exception. Each call changes its cache, so the calls must
/// be in one stream's order, and it can be neither updated nor relocated. If the CPU fails or
/// stalls in a call, that call's y is NaN, and a later call or `expert_cache` throws.
class SwitchGLU {
 public:
  /// Loads the layer named `prefix` from a checkpoint folder or one .safetensors file.
  static SwitchGLU load(const std::filesystem::path& path, std::string_view prefix,
                        const LoadOptions& options = {});
  static SwitchGLU from_weights(const Weights& weights, std::string_view prefix,
                                const LoadOptions& options = {});

  /// Says whether a layer that `options` describes would load and take an `x` of `dtype`, and
  /// otherwise why not. It needs no weights. Without a format in `options`, they are of `dtype`.
  static Verdict supports(const LayerShape& shape, DType dtype, const LoadOptions& options = {});

  /// Overwrites the weights at their address, so that captured CUDA graphs and copies of the layer
  /// compute with the new ones. It waits for the device, and no call may start before it returns.
  ///
  /// The arguments are those of `from_weights`, but the device is the layer's, and so is any
  /// setting that `options` leaves out. `options.allocate` supplies a second buffer, which is soon
  /// dropped. Weights that would need other kernels are refused, and a refusal changes nothing.
  void update(const Weights& weights, std::string_view prefix, const LoadOptions& options = {});

  [[nodiscard]] Plan plan(std::int64_t tokens, int top_k, DType dtype = DType::kFloat32,
                          const Options& options = Options::from_environment()) const;

  /// Computes `y`, of `x`'s type: [..., H] with scores, or each expert's row, [..., k, H], without.
  /// It neither allocates nor waits for the GPU, so a CUDA graph can capture it.
  ///
  /// @param x           [..., H] of float32, float16 or bfloat16
  /// @param indices     [..., k] of 32- or 64-bit integers; an id outside [0, E) contributes zero
  /// @param scores      [..., k] of float32, float16 or bfloat16
  /// @param y           must not overlap an input
  /// @param expert_map  integers that give each id its expert in this layer, or -1 for another
  ///                    rank's; an id outside the map contributes zero
  void forward(const TensorView& x, const TensorView& indices,
               const std::optional<TensorView>& scores, const MutableTensorView& y,
               const Context& context, const Options& options = Options::from_environment(),
               const std::optional<TensorView>& expert_map = {}) const;

  /// Returns the same layer over a copy of its repacked weights: the buffer from
  /// `LoadOptions::allocate`. The copy is on the same device and aligned to 16 bytes, and the
  /// caller keeps it alive. A call may read weights while the kernel before it still runs, so that
  /// one must not write them. `update` writes to the copy.
  [[nodiscard]] SwitchGLU relocated(const void* weights) const;

  /// Copies the weights to `device`, in a layout that depends on neither the device nor the
  /// release. `from_weights` with an empty prefix and the same activation gives this layer again.
  [[nodiscard]] OwnedWeights unpack(Device device = Device::cpu()) const;

  [[nodiscard]] std::int64_t num_experts() const;
  [[nodiscard]] std::int64_t hidden_size() const;
  [[nodiscard]] std::int64_t intermediate_size() const;
  [[nodiscard]] Activation activation() const;
  [[nodiscard]] Device device() const;
  /// Returns the size of the repacked weights.
  [[nodiscard]] std::size_t weight_bytes() const;

  /// Returns nothing unless the layer has `cached_experts`. It waits for the device.
  [[nodiscard]] std::optional<ExpertCacheUsage> expert_cache() const;

  /// Encodes the shapes, formats and settings. Layers with equal descriptors can run each other's
  /// repacked weights.
  [[nodiscard]] Descriptor descriptor() const;

  /// Says the same in words.
  friend std::string to_string(const SwitchGLU& layer);

 private:
  struct State;
  explicit SwitchGLU(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

}  // namespace switchglu
