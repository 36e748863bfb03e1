#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "switchglu/route.h"
#include "switchglu/switch_glu.h"

namespace switchglu {

/// A router, its experts, and perhaps a shared expert with or without a gate:
///
///     y = experts(x, route(router x)) + sigmoid(shared_gate x) * shared(x)
///
/// Copies share its weights, and its calls work like those of a `SwitchGLU`.
class MoeBlock {
 public:
  /// `prefix` holds both router and experts, such as "model.layers.0.mlp". Without a `rule`, the
  /// model's family and configuration give it.
  static MoeBlock load(const std::filesystem::path& path, std::string_view prefix,
                       const LoadOptions& options = {},
                       const std::optional<RoutingRule>& rule = {});
  static MoeBlock from_weights(const Weights& weights, std::string_view prefix,
                               const RoutingRule& rule, const LoadOptions& options = {});

  /// See `SwitchGLU::update`. The block keeps its rule.
  void update(const Weights& weights, std::string_view prefix, const LoadOptions& options = {});

  /// Returns the experts' plan, with a workspace for the whole of `forward` or `route`.
  [[nodiscard]] Plan plan(std::int64_t tokens, DType dtype = DType::kFloat32,
                          const Options& options = Options::from_environment()) const;

  /// `x` and `y` are [..., H] of one floating-point type.
  void forward(const TensorView& x, const MutableTensorView& y, const Context& context,
               const Options& options = Options::from_environment()) const;
  /// Runs only the router.
  void route(const TensorView& x, const Routes& routes, const Context& context,
             const Options& options = Options::from_environment()) const;

  /// See `SwitchGLU::relocated`.
  [[nodiscard]] MoeBlock relocated(const void* weights) const;

  /// See `SwitchGLU::unpack`. The rule is not among the tensors.
  [[nodiscard]] OwnedWeights unpack(Device device = Device::cpu()) const;

  /// Returns the number of experts that the router chooses from.
  [[nodiscard]] std::int64_t num_experts() const;
  [[nodiscard]] std::int64_t hidden_size() const;
  [[nodiscard]] Activation activation() const;
  [[nodiscard]] RoutingRule rule() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] std::size_t weight_bytes() const;

  /// See `SwitchGLU::descriptor`.
  [[nodiscard]] Descriptor descriptor() const;
  friend std::string to_string(const MoeBlock& block);

 private:
  struct State;
  explicit MoeBlock(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

}  // namespace switchglu
