#include "model/quantization_policy.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "core/refuse.h"
#include "formats/make_format.h"
#include "layer/quantized.h"

namespace switchglu::model {
namespace {

/// In the order of `TensorRole`.
constexpr auto kRoleNames =
    std::to_array<std::string_view>({"experts", "mlp", "attention", "attention_output", "router",
                                     "embedding", "head", "tied_embedding"});

/// The relative L2 error that a format leaves in normally distributed weights.
double typical_error(const CodecInfo& codec) {
  if (codec.has_offsets) return 1.28 / ((1 << codec.bits) - 1);
  if (codec.bits == 8) return 0.027;
  return codec.has_global_scale ? 0.087 : 0.112;
}

}  // namespace

TensorRole parse_tensor_role(std::string_view name) {
  const auto* found = std::ranges::find(kRoleNames, name);
  if (found == kRoleNames.end()) {
    refuse("the role is '{}': expected one of {}", name, fmt::join(kRoleNames, ", "));
  }
  return static_cast<TensorRole>(found - kRoleNames.begin());
}

QuantizationPolicy::QuantizationPolicy(const Quantization& requested, std::string_view family)
    : requested_(requested), family_(family) {
  if (requested.global_scale) {
    refuse("each matrix of a model gets a global_scale of its own: give none");
  }
  format_of(requested, DType::kFloat32);
}

/// Every token passes through the matrices outside the experts, which are a small part of an MoE
/// model, so extra bits buy the most quality there.
int QuantizationPolicy::min_bits(TensorRole role) const {
  const CodecInfo& codec = format_of(requested_, DType::kFloat32).info();
  // mlx-lm also gives these two of Granite's matrices 8 bits.
  const bool is_granite = family_ == "granitemoe";
  const bool is_fine = codec.has_offsets && codec.bits >= 4;
  switch (role) {
    case TensorRole::kExperts: return 0;
    case TensorRole::kAttentionOutput: return is_granite ? 8 : 4;
    case TensorRole::kEmbedding: return is_fine ? 4 : 8;
    case TensorRole::kHead: return is_fine && !is_granite ? 4 : 8;
    case TensorRole::kTiedEmbedding: return 8;
    default: return 4;
  }
}

std::optional<Format> QuantizationPolicy::format_for(TensorRole role, std::string_view name,
                                                     std::int64_t columns, DType dtype) const {
  // A router is tiny, and a small error in its logits sends a token to other experts.
  if (role == TensorRole::kRouter) return std::nullopt;

  Format format = format_of(requested_, dtype);
  const int bits = min_bits(role);
  // An 8-bit float has five times the error of 8-bit affine, in about as many bytes.
  if (format.info().bits < bits || (bits == 8 && !format.info().has_offsets)) {
    format = make_format("affine", bits, columns % 64 == 0 ? 64 : 32, dtype);
  }
  if (columns % format.group_size == 0) return format;

  // The experts are most of a model, so to leave them would be to ignore the request.
  if (role == TensorRole::kExperts) {
    refuse(
        "the experts of {} have rows of {} weights, which are not whole groups of {}: give a group "
        "size that divides that",
        name, columns, format.group_size);
  }
  return std::nullopt;
}

void check_quantization_error(std::string_view name, const Format& format, bool has_global_scale,
                              double error) {
  const CodecInfo& codec = format.info();
  const double typical = typical_error(codec);
  // Outliers alone can more than double the error. The loss from a missing global scale is
  // avoidable, so less of it is tolerated.
  const bool lacks_global_scale = codec.has_global_scale && !has_global_scale;
  if (error <= typical * (lacks_global_scale ? 1.4 : 4)) return;
  refuse("{} would have an error of {:.1f}% as {}, which normally gives {:.1f}%: {}", name,
         100 * error, to_string(format), 100 * typical,
         lacks_global_scale
             ? "its weights need a global scale, which mlx-lm applies only to experts on a GPU. "
               "Choose another mode, or quantize to nvfp4 while loading"
             : "the scales cannot represent its weights");
}

}  // namespace switchglu::model
