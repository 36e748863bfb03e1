// Layers and calls drawn from seeds, for the combinations that no other test thought of.
// SWITCHGLU_CASES sets their number.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>

#include "core/random.h"
#include "formats/codecs/fp8.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

SWITCHGLU_ON_EVERY_TARGET(Properties);

template <class Range>
auto one_of(Random& random, const Range& choices) {
  return choices[random.below(std::ssize(choices))];
}

bool one_in(Random& random, int odds) { return random.below(odds) == 0; }

/// From 1 to `most`, and more often small.
std::int64_t up_to(Random& random, std::int64_t most) {
  return 1 + random.below(1 + random.below(most));
}

/// A whole number of groups. It is 32 or more, since the bounds are relative to a whole row.
std::int64_t draw_width(Random& random, const Format& format) {
  const std::int64_t unit = std::max(format.group_size, 1);
  return (31 / unit + up_to(random, 512 / unit)) * unit;
}

GluSpec draw_layer(Random& random) {
  using Kind = Activation::Kind;
  const std::vector<Format> formats = all_formats();
  const Format first = one_of(random, formats);
  const Format other = one_of(random, formats);
  // FP8 has to be declared, and the option that does so covers the whole layer.
  const bool can_mix = first.info().mode != Fp8::kMode && other.info().mode != Fp8::kMode;
  const Format down = can_mix && one_in(random, 4) ? other : first;
  const std::int64_t experts = up_to(random, 24);
  const std::int64_t hidden = draw_width(random, first);
  const std::int64_t width = draw_width(random, down);
  const bool has_bias = one_in(random, 2);
  const Activation activation{
      one_of(random,
             std::array{Kind::kSwiGLU, Kind::kGeGLU, Kind::kClippedSwiGLU, Kind::kClampedSwiGLU}),
      random.uniform(1, 2), random.uniform(0.5F, 7)};

  const MatrixSpec inward{first, experts, width, hidden, has_bias};
  return {inward, inward, {down, experts, hidden, width, has_bias}, activation};
}

Batch draw_batch(Random& random, const GluSpec& spec) {
  const std::int64_t tokens = one_in(random, 3) ? 1 : up_to(random, 80);
  const std::int64_t top_k = up_to(random, 10);
  const DType dtype = one_of(random, kFloatTypes);
  Batch batch = bench::random_batch(spec, tokens, top_k, dtype, random.bits());

  const bool is_skewed = one_in(random, 3);
  const bool has_holes = one_in(random, 3);
  for (std::int64_t& id : batch.ids) {
    if (is_skewed) id = spec.experts() - up_to(random, up_to(random, spec.experts()));
    if (has_holes && one_in(random, 4)) id = one_in(random, 2) ? -1 : spec.experts();
  }
  if (one_in(random, 4)) batch.scores.clear();
  return batch;
}

TEST_P(Properties, AnyLayerAndCallMatchFloat64) {
  const char* asked = std::getenv("SWITCHGLU_CASES");
  const int cases = asked != nullptr ? std::stoi(asked) : 100;
  for (int seed = 0; seed < cases && !HasFailure(); ++seed) {
    Random random(seed);
    const GluSpec spec = draw_layer(random);
    const Batch batch = draw_batch(random, spec);
    const bench::Staging staging{.id_type = one_in(random, 2) ? DType::kInt32 : DType::kInt64,
                                 .skew = static_cast<std::size_t>(random.below(4))};
    SCOPED_TRACE(testing::Message()
                 << "seed " << seed << ": " << spec.experts() << " experts of "
                 << spec.hidden_size() << " x " << spec.intermediate_size() << ", "
                 << to_string(spec.gate.format) << " then " << to_string(spec.down.format) << ", "
                 << to_string(spec.activation.kind));

    const SyntheticGlu synthetic(spec, seed);
    expect_right(load(synthetic), batch, staging);
  }
}

}  // namespace
}  // namespace switchglu::test
