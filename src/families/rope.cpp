#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/system.h"
#include "families/model_spec.h"

namespace switchglu {
namespace {

Json either(const Json& first, const Json& second) { return first ? first : second; }

float yarn_gain(const Json& scaling, double factor) {
  const auto scale = [&](double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
  };
  const auto weight = [&](std::string_view key) {
    return scaling[key] ? scaling[key].number() : 0;
  };
  const bool is_ratio = weight("mscale") > 0 && weight("mscale_all_dim") > 0;
  const double usual =
      is_ratio ? scale(weight("mscale")) / scale(weight("mscale_all_dim")) : scale(1);
  return static_cast<float>(scaling["attention_factor"].positive(usual));
}

/// Columns that turned often within the original context stay, those that did not are slowed by
/// the factor, and a ramp lies between.
void apply_yarn(RopeSpec& rope, const Json& scaling, double theta, double original, int trained) {
  const double factor = scaling["factor"].positive(trained / original);
  const auto half = static_cast<double>(rope.frequencies.size());
  const auto column_with = [&](std::string_view key, double table) {
    return half * std::log(original / (scaling[key].positive(table) * 2 * std::numbers::pi)) /
           std::log(theta);
  };
  const bool truncates = scaling["truncate"].flag(true);
  double low = column_with("beta_fast", 32);
  double high = column_with("beta_slow", 1);
  low = std::max(truncates ? std::floor(low) : low, 0.0);
  high = std::min(truncates ? std::ceil(high) : high, 2 * half - 1);
  if (high == low) high += 1e-3;
  for (int i = 0; float& frequency : rope.frequencies) {
    const double ramp = std::clamp((i++ - low) / (high - low), 0.0, 1.0);
    frequency = static_cast<float>(frequency * (1 - ramp + ramp / factor));
  }
  rope.scale = yarn_gain(scaling, factor);
  rope.context = factor * original;
}

int rotary_columns(const Json& share, int head_dim) {
  const double exact = share.positive(1) * head_dim;
  const int columns = exact > head_dim ? 0 : static_cast<int>(exact);
  if (columns == 0 || columns % 2 != 0) share.reject("at most 1, and an even number of columns");
  return columns;
}

RopeSpec plain(const Json& base, int columns) {
  const double theta = base.positive();
  if (theta <= 1) base.reject("a number above 1");
  RopeSpec rope{{}, columns / 2};
  for (int i = 0; i < columns; i += 2) {
    rope.frequencies.push_back(
        1 / static_cast<float>(std::pow(theta, static_cast<double>(i) / columns)));
  }
  return rope;
}

void slow_down(RopeSpec& rope, double factor) {
  for (float& frequency : rope.frequencies) frequency /= static_cast<float>(factor);
}

RopeSpec scaled(const ModelConfig& config, const Json& scaling, const Json& base, int columns,
                int trained) {
  RopeSpec rope = plain(base, columns);
  // Text has the same position along each of mrope's axes.
  const Json type = either(scaling["rope_type"], scaling["type"]);
  const std::string name = type ? type.string() : "default";
  if (name == "yarn") {
    constexpr std::string_view kOriginal = "original_max_position_embeddings";
    const Json original = either(config.find({kOriginal}), scaling[kOriginal]);
    apply_yarn(rope, scaling, base.number(), original.positive(trained), trained);
  } else if (name == "linear") {
    slow_down(rope, scaling["factor"].positive());
  } else if (name != "default" && name != "mrope") {
    type.reject("default, mrope, linear or yarn");
  }
  return rope;
}

}  // namespace

std::vector<Rotary::CosSin> RopeSpec::cos_sin(int first, int count) const {
  std::vector<Rotary::CosSin> table(count * frequencies.size());
#pragma omp parallel for num_threads(thread_count()) if (count > 1024)
  for (int row = 0; row < count; ++row) {
    for (std::size_t i = 0; i < frequencies.size(); ++i) {
      // Models were trained with the angle rounded to float32.
      const float angle = static_cast<float>(first + row) * frequencies[i];
      table[row * frequencies.size() + i] = {scale * std::cos(angle), scale * std::sin(angle)};
    }
  }
  return table;
}

RopeSpec RopeSpec::read(const ModelConfig& config, int head_dim, int trained) {
  const Json parameters = config.find({"rope_parameters"});
  Json scaling = config.find({"rope_scaling"});
  if (!scaling || scaling.members().empty()) scaling = parameters;
  const Json share =
      either(scaling["partial_rotary_factor"], config.find({"partial_rotary_factor"}));
  int columns = head_dim;
  if (!config.family().decoder.value_or(DecoderTraits{}).reads_partial_rotary) {
    if (share && share.number() != 1) share.reject("1");
  } else if (const Json count = config.find({"rotary_dim"}); count && !share) {
    columns = count.count(head_dim);
    if (columns % 2 != 0) count.reject("an even number");
  } else {
    columns = rotary_columns(either(share, config.default_of("partial_rotary_factor")), head_dim);
  }
  const Json base =
      either(scaling["rope_theta"], either(config.find({"rope_theta"}), parameters["rope_theta"]));
  return scaled(config, scaling, either(base, config.default_of("rope_theta")), columns, trained);
}

RopeSpec RopeSpec::read(const ModelConfig& config, int head_dim, int trained, bool is_sliding) {
  const Json each = config.setting({"rope_parameters"});
  const Json own = each[is_sliding ? "sliding_attention" : "full_attention"];
  if (!own) own.reject("an object");
  const Json share = own["partial_rotary_factor"];
  if (!own["rope_type"] || own["rope_type"].string() != "proportional") {
    if (share && share.number() != 1) share.reject("1");
    return scaled(config, own, own["rope_theta"], head_dim, trained);
  }
  // The frequencies are those of a whole head, but only the quickest pairs turn.
  RopeSpec rope = plain(own["rope_theta"], head_dim);
  rope.frequencies.resize(rotary_columns(share, head_dim) / 2);
  slow_down(rope, own["factor"].positive(1));
  return rope;
}

}  // namespace switchglu
