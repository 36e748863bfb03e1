#include "bench/batch.h"

#include <numeric>
#include <utility>

#include "core/floats.h"
#include "core/random.h"
#include "testing/reference.h"

namespace switchglu::bench {

std::vector<std::int64_t> random_ids(std::int64_t tokens, std::int64_t top_k, std::int64_t experts,
                                     std::uint64_t seed) {
  Random random(seed, 1);
  std::vector<std::int64_t> deck(experts);
  std::iota(deck.begin(), deck.end(), 0);
  std::vector<std::int64_t> ids(tokens * top_k);
  for (std::int64_t pair = 0; pair < tokens * top_k; ++pair) {
    const std::int64_t dealt = pair % top_k % experts;
    std::swap(deck[dealt], deck[dealt + random.below(experts - dealt)]);
    ids[pair] = deck[dealt];
  }
  return ids;
}

Batch random_batch(const GluSpec& spec, std::int64_t tokens, std::int64_t top_k, DType dtype,
                   std::uint64_t seed) {
  Batch batch{.dtype = dtype,
              .tokens = tokens,
              .top_k = top_k,
              .x = std::vector<float>(tokens * spec.hidden_size()),
              .ids = random_ids(tokens, top_k, spec.experts(), seed),
              .scores = std::vector<float>(tokens * top_k)};
  Random random(seed);
  visit_float(dtype, [&]<class T>(T) {
    for (float& value : batch.x) value = to_float(from_float<T>(random.normal()));
  });
  for (float& score : batch.scores) score = random.uniform(0.5F, 1.5F) / static_cast<float>(top_k);
  return batch;
}

std::vector<double> expected_result(const StoredGlu& layer, const Batch& batch) {
  return reference::switch_glu(layer, std::vector<double>(batch.x.begin(), batch.x.end()),
                               batch.ids,
                               std::vector<double>(batch.scores.begin(), batch.scores.end()));
}

std::vector<double> expected_token(const StoredGlu& layer, const Batch& batch, std::int64_t token) {
  const auto x = row_of(batch.x, batch.tokens, token);
  const auto scores = row_of(batch.scores, batch.tokens, token);
  return reference::switch_glu(layer, std::vector<double>(x.begin(), x.end()),
                               row_of(batch.ids, batch.tokens, token),
                               std::vector<double>(scores.begin(), scores.end()));
}

}  // namespace switchglu::bench
