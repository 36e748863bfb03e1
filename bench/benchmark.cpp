#include "bench/benchmark.h"

#include <algorithm>
#include <set>
#include <utility>

#include "bench/floor.h"
#include "bench/machine.h"
#include "bench/staged_call.h"
#include "core/refuse.h"
#include "testing/reference.h"

namespace switchglu::bench {
namespace {

/// Calls rotate over copies of the layer that together hold this much: several times any cache.
constexpr std::size_t kColdBytes = std::size_t{1} << 30;
constexpr std::size_t kMaxCopies = 64;
/// A sample is a run of calls, each with another copy and routing, that reads about this much.
constexpr double kSampleBytes = 1.5e9;
constexpr std::size_t kMaxCalls = 64;
/// Arms take turns until they have used this time, within these counts of samples.
constexpr double kSeconds = 2;
constexpr std::size_t kMinSamples = 3;
constexpr std::size_t kMaxSamples = 41;

struct Summary {
  double median, spread;
};

std::vector<Summary> time_in_turns(const std::vector<Timer>& timers) {
  for (const Timer& timer : timers) timer();
  std::vector<std::vector<double>> samples(timers.size());
  double used = 0;
  for (std::size_t n = 0; n < kMinSamples || (n < kMaxSamples && used < kSeconds); ++n) {
    for (std::size_t arm = 0; arm < timers.size(); ++arm) {
      used += samples[arm].emplace_back(timers[arm]());
    }
  }
  std::vector<Summary> summaries;
  for (std::vector<double>& times : samples) {
    std::ranges::sort(times);
    const std::size_t n = times.size();
    summaries.push_back({times[n / 2], (times[3 * n / 4] - times[n / 4]) / times[n / 2]});
  }
  return summaries;
}

/// The routings of a sample's calls.
struct Routings {
  std::vector<Array> ids;
  std::vector<std::size_t> bytes;  ///< of the experts that each touches
  double total_bytes = 0;
};

Routings draw_routings(const StoredGlu& layer, const Settings& settings, std::int64_t tokens,
                       std::size_t copies) {
  Routings routings;
  // Whole turns over the copies, so that the next sample starts on the coldest.
  for (std::size_t call = 0;
       call % copies != 0 || (call < kMaxCalls && routings.total_bytes < kSampleBytes); ++call) {
    std::vector<std::int64_t> ids = random_ids(tokens, settings.top_k, layer.experts(), call);
    if (settings.skewed) {
      for (std::size_t pair = 0; pair < ids.size(); ++pair) ids[pair] = ids[pair % settings.top_k];
    }
    routings.ids.emplace_back(settings.device, DType::kInt32, Shape{tokens, settings.top_k})
        .write(ids);
    std::size_t& bytes = routings.bytes.emplace_back();
    for (const std::int64_t id : std::set(ids.begin(), ids.end())) {
      bytes += layer.spec(layer.find(id).bank - layer.banks.data()).expert_bytes();
    }
    routings.total_bytes += static_cast<double>(routings.bytes.back());
  }
  return routings;
}

/// Returns the first and the last token's results, end to end.
template <class Token>
std::vector<double> first_and_last(std::int64_t tokens, const Token& token) {
  std::vector<double> values = token(0);
  if (tokens > 1) {
    for (const double value : token(tokens - 1)) values.push_back(value);
  }
  return values;
}

}  // namespace

double Comparison::floor_seconds() const {
  return std::max(read_seconds, compute_seconds.value_or(0));
}

Benchmark::Benchmark(Subject subject, const Settings& settings)
    : subject_(std::move(subject)), settings_(settings) {
  std::shared_ptr<void> memory;
  const LoadOptions placement{
      .device = settings.device,
      .batch_invariant = settings.batch_invariant,
      .allocate = [&](std::size_t bytes) { return memory = allocate(settings.device, bytes); },
      .act_bits = settings.act_bits};
  for (std::size_t bytes = 0; bytes < kColdBytes && copies_.size() < kMaxCopies;) {
    SwitchGLU layer = subject_.load(placement);
    bytes += layer.weight_bytes();
    copies_.push_back({std::move(layer), static_cast<const std::byte*>(memory.get())});
  }
  flop_rate_ = machine_for(settings.device).flop_rate(settings.dtype);
}

const Benchmark::Copy& Benchmark::copy_for(std::size_t call) const {
  return copies_[call % copies_.size()];
}

Comparison Benchmark::measure(std::int64_t tokens) const {
  if (tokens < 1 || tokens > kMaxTokens) {
    refuse("cannot time {} tokens: expected between 1 and {}", tokens, kMaxTokens);
  }
  Machine& machine = machine_for(settings_.device);
  GluSpec spec = subject_.stored.spec(0);
  spec.gate.experts = subject_.stored.experts();
  const SwitchGLU& layer = copies_.front().layer;
  const Batch batch = random_batch(spec, tokens, settings_.top_k, settings_.dtype);

  Options options = Options::from_environment();
  std::vector<StagedCall> arms;
  if (arms.emplace_back(layer, batch, options).plan.path == Path::kFused) {
    options.fused = false;
    arms.emplace_back(layer, batch, options);
  }

  const Routings routings = draw_routings(subject_.stored, settings_, tokens, copies_.size());
  const std::size_t calls = routings.ids.size();
  std::vector<Timer> timers;
  timers.reserve(arms.size() + machine.read_styles());
  for (const StagedCall& arm : arms) {
    timers.push_back(machine.timer([&](void* stream) {
      for (std::size_t call = 0; call < calls; ++call) {
        arm.run(copy_for(call).layer, routings.ids[call], stream);
      }
    }));
  }
  ColdReads reads{.copies = {}, .copy_bytes = layer.weight_bytes(), .call_bytes = routings.bytes};
  for (const Copy& copy : copies_) reads.copies.push_back(copy.weights);
  for (Timer& timer : read_timers(machine, reads)) timers.push_back(std::move(timer));
  const std::vector<Summary> times = time_in_turns(timers);

  const auto per_call = [&](double total) { return total / static_cast<double>(calls); };
  const auto quickest_read =
      std::min_element(times.begin() + std::ssize(arms), times.end(),
                       [](const Summary& a, const Summary& b) { return a.median < b.median; });
  Comparison comparison;
  comparison.weight_bytes = per_call(routings.total_bytes);
  comparison.read_seconds = per_call(quickest_read->median);
  if (flop_rate_) {
    const std::int64_t multiply_adds =
        3 * tokens * settings_.top_k * spec.hidden_size() * spec.intermediate_size();
    comparison.compute_seconds = 2 * static_cast<double>(multiply_adds) / *flop_rate_;
  }

  const std::vector<double> expected = first_and_last(
      tokens, [&](std::int64_t token) { return expected_token(subject_.stored, batch, token); });
  for (std::size_t index = 0; index < arms.size(); ++index) {
    StagedCall& arm = arms[index];
    arm.y.poison();
    arm.run(layer);
    const std::vector<double> actual = first_and_last(tokens, [&](std::int64_t token) {
      return arm.y.read(token * spec.hidden_size(), spec.hidden_size());
    });
    comparison.paths.push_back({arm.plan, per_call(times[index].median), times[index].spread,
                                reference::relative_error(actual, expected)});
  }
  return comparison;
}

}  // namespace switchglu::bench
