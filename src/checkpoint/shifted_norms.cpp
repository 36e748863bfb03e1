#include "checkpoint/shifted_norms.h"

#include <algorithm>

#include "checkpoint/import.h"
#include "core/refuse.h"

namespace switchglu {
namespace {

double mean_of(const Weights& weights, const Names& endings) {
  double sum = 0;
  std::int64_t count = 0;
  for (const auto& [name, tensor] : weights) {
    const auto ends_name = [&](const std::string& end) { return name.ends_with(end); };
    if (std::ranges::none_of(endings, ends_name)) continue;
    for (const float value : import_floats(weights, name, tensor.shape.elements())) sum += value;
    count += tensor.shape.elements();
  }
  return sum / static_cast<double>(std::max<std::int64_t>(count, 1));
}

}  // namespace

bool has_shifted_norms(const Checkpoint& checkpoint) {
  const Family& family = checkpoint.config().family();
  if (checkpoint.config().is_gguf() || !family.mlx || family.mlx->shifted.empty()) return false;
  // The converters that add the 1 also rename the experts.
  const std::string experts = fmt::format(".{}.", family.tensors.experts);
  const auto is_renamed = [&](const auto& entry) {
    return entry.first.find(experts) != std::string_view::npos;
  };
  if (std::ranges::none_of(checkpoint.catalog(), is_renamed)) return false;
  if (!family.mlx->shift_varies) return true;
  if (const Json stated = checkpoint.config().find({"preshifted_norm_weights"}))
    return stated.flag(false);

  // Qwen3.8-Flash-Next is published with a mean of about 0.2.
  constexpr double kMaxUnshifted = 0.5;
  constexpr double kMinShifted = 0.85;
  const double mean = mean_of(checkpoint.tensors(), family.mlx->shifted);
  if (mean > kMaxUnshifted && mean < kMinShifted) {
    refuse(
        "the norms' weights have a mean of {:.2f}, which does not show whether the conversion to "
        "MLX's layout added 1 to them: set preshifted_norm_weights in config.json to true or false",
        mean);
  }
  return mean >= kMinShifted;
}

}  // namespace switchglu
