// Sequences go through `GatedDeltaRule` side by side, in steps of any length.

#include "ops/delta_rule.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "ops/backend.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

constexpr int kSlots = 3;
constexpr float kEpsilon = 1e-6F;

/// Some tokens of the sequence in a slot.
struct Piece {
  int slot, count;
};

class DeltaRule : public OnEveryTarget {
 protected:
  /// Random weights, and states and histories full of NaN.
  class Layer {
   public:
    Layer(const DeltaHeads& heads, int taps, DType dtype)
        : heads_(heads),
          taps_(taps),
          dtype_(dtype),
          states_(device_, DType::kFloat32, {kSlots, heads.value_heads, heads.state_size()}),
          history_(device_, dtype,
                   {kSlots, Convolution{.taps = taps}.history_length(), heads.channels()}) {
      // The heads remember from thousands of tokens down to none.
      for (int head = 0; head < heads.value_heads; ++head)
        a_log_.push_back(-8 +
                         12.0F * static_cast<float>(head) / static_cast<float>(heads.value_heads));
    }

    /// Returns each piece's results. All the sequences have the same tokens.
    std::vector<std::vector<double>> step(const std::vector<Piece>& pieces, bool batch_invariant) {
      std::vector<Segment> list;
      std::vector<int> of_token;
      std::vector<float> rows;
      Segments segments;
      for (const auto [slot, count] : pieces) {
        if (count == 1 && segments.decode_tokens == segments.tokens) ++segments.decode_tokens;
        list.push_back({segments.tokens, count, positions_[slot], slot, 0});
        of_token.insert(of_token.end(), count, segments.count++);
        rows.insert(rows.end(), row(positions_[slot]), row(positions_[slot] + count));
        positions_[slot] += count;
        segments.tokens += count;
      }
      bench::Array x(device_, dtype_, {std::ssize(rows)});
      x.write(rows);
      const auto device_list = upload<Segment>(device_, list);
      const auto device_of_token = upload<int>(device_, of_token);
      segments.list = device_list.get();
      segments.of_token = device_of_token.get();

      const std::vector<double> y = run(x, segments, batch_invariant);
      std::vector<std::vector<double>> results;
      for (const Segment& segment : list) {
        const auto part =
            std::span(y).subspan(std::size_t{1} * segment.first * heads_.value_size(),
                                 std::size_t{1} * segment.count * heads_.value_size());
        results.emplace_back(part.begin(), part.end());
      }
      return results;
    }

    void restart(int slot) { positions_[slot] = 0; }
    [[nodiscard]] int position(int slot) const { return positions_[slot]; }

    /// Returns the first `length` tokens' results in float64.
    [[nodiscard]] std::vector<double> expected(int length) const {
      std::vector<double> y(std::size_t{1} * length * heads_.value_size());
      for (int head = 0; head < heads_.value_heads; ++head) {
        std::vector<double> state(heads_.state_size());
        for (int token = 0; token < length; ++token)
          advance(token, head, state, &y[token * heads_.value_size() + head * heads_.value_dim]);
      }
      return y;
    }

   private:
    static constexpr int kMaxLength = 300;
    static double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
    static const float* floats_of(const bench::Array& array) {
      return static_cast<const float*>(array.view().data);
    }

    /// A token has the convolution's channels, z, b and a.
    [[nodiscard]] const double* row(int token) const {
      return inputs_.data() + std::ptrdiff_t{token} * stride_;
    }

    [[nodiscard]] std::vector<double> run(const bench::Array& x, const Segments& segments,
                                          bool batch_invariant) const {
      const auto columns = [&](int first) {
        return Strided{static_cast<const std::byte*>(x.view().data) + first * size_of(dtype_),
                       stride_};
      };
      const bench::Array y(device_, dtype_, {segments.tokens, heads_.value_size()});
      const auto a_log = upload<float>(device_, a_log_);
      const GatedDeltaRule op{.heads = heads_,
                              .dtype = dtype_,
                              .segments = segments,
                              .convolution = {columns(0), heads_.channels(), taps_, 1,
                                              floats_of(weights_), history_.mutable_view().data},
                              .z = columns(heads_.channels()),
                              .b = columns(b_),
                              .a = columns(b_ + heads_.value_heads),
                              .a_log = a_log.get(),
                              .dt_bias = floats_of(dt_bias_),
                              .norm = floats_of(norm_),
                              .epsilon = kEpsilon,
                              .states = static_cast<float*>(states_.mutable_view().data),
                              .y = y.mutable_view().data};
      const Backend& backend = backend_for(device_);
      const bench::Array workspace = workspace_of(backend.workspace_bytes(&op));
      const std::unique_ptr<Stream> stream = backend.make_stream();
      backend.run(op, {stream->handle(), workspace.mutable_view().data, GetParam().options(),
                       batch_invariant});
      stream->synchronize();
      EXPECT_TRUE(states_.guards_intact() && history_.guards_intact() &&
                  workspace.guards_intact() && y.guards_intact());
      return y.read();
    }

    [[nodiscard]] std::vector<double> convolved(int token, int first, int count) const {
      std::vector<double> values(count);
      for (int channel = first; double& value : values) {
        for (int tap = std::max(taps_ - 1 - token, 0); tap < taps_; ++tap)
          value += weight_values_[tap * heads_.channels() + channel] *
                   row(token - taps_ + 1 + tap)[channel];
        value *= sigmoid(value);
        ++channel;
      }
      return values;
    }

    [[nodiscard]] std::vector<double> unit(int token, int first) const {
      std::vector<double> values = convolved(token, first, heads_.key_dim);
      const double length =
          std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 1e-6));
      for (double& value : values) value /= length;
      return values;
    }

    /// The state is [column][key] here.
    void advance(int token, int head, std::vector<double>& state, double* y) const {
      const std::vector<double> query = unit(token, heads_.query_channel(head / heads_.group()));
      const std::vector<double> key = unit(token, heads_.key_channel(head / heads_.group()));
      const std::vector<double> value =
          convolved(token, heads_.value_channel(head), heads_.value_dim);
      const double step =
          std::log1p(std::exp(row(token)[b_ + heads_.value_heads + head] + dt_bias_values_[head]));
      const double decay = std::exp(-std::exp(double{a_log_[head]}) * step);
      for (double& each : state) each *= decay;
      double squares = 0;
      for (int column = 0; column < heads_.value_dim; ++column) {
        double* own = &state[std::size_t{1} * column * heads_.key_dim];
        const double delta = sigmoid(row(token)[b_ + head]) *
                             (value[column] - std::inner_product(key.begin(), key.end(), own, 0.0));
        for (int k = 0; k < heads_.key_dim; ++k) own[k] += key[k] * delta;
        y[column] =
            std::inner_product(query.begin(), query.end(), own, 0.0) / std::sqrt(heads_.key_dim);
        squares += y[column] * y[column];
      }
      for (int column = 0; column < heads_.value_dim; ++column) {
        const double z = row(token)[heads_.channels() + head * heads_.value_dim + column];
        y[column] *= norm_values_[column] * z * sigmoid(z) /
                     std::sqrt(squares / heads_.value_dim + kEpsilon);
      }
    }

    Device device_ = GetParam().device;
    DeltaHeads heads_;
    int taps_;
    DType dtype_;
    int b_ = heads_.channels() + heads_.value_size();
    int stride_ = b_ + 2 * heads_.value_heads;
    std::vector<double> inputs_ = random_array(dtype_, {kMaxLength, stride_}).read();
    bench::Array weights_ = random_array(DType::kFloat32, {taps_, heads_.channels()});
    bench::Array dt_bias_ = random_array(DType::kFloat32, {heads_.value_heads});
    bench::Array norm_ = random_array(DType::kFloat32, {heads_.value_dim});
    std::vector<double> weight_values_ = weights_.read(), dt_bias_values_ = dt_bias_.read(),
                        norm_values_ = norm_.read();
    std::vector<float> a_log_;
    bench::Array states_, history_;
    std::array<int, kSlots> positions_{};
  };
};
SWITCHGLU_ON_ALL_HARDWARE(DeltaRule);

TEST_P(DeltaRule, MatchesFloat64InChunksAndInSingleTokens) {
  const std::vector<std::vector<Piece>> steps{{{2, 1}, {0, 33}, {1, 2}},
                                              {{0, 1}, {2, 1}, {1, 95}},
                                              {{1, 1}, {2, 5}, {0, 1}},
                                              {{1, 1}, {0, 1}, {2, 1}},
                                              {{0, 64}, {1, 31}, {2, 3}}};
  for (const auto& [heads, taps] : {std::pair{DeltaHeads{2, 4, 128, 128}, 4},
                                    {{1, 5, 48, 80}, 2},
                                    {{3, 3, 16, 16}, 1},
                                    {{2, 6, 64, 32}, 3}}) {
    for (const DType dtype : kFloatTypes) {
      SCOPED_TRACE(testing::Message() << to_string(dtype) << ", keys of " << heads.key_dim);
      Layer layer(heads, taps, dtype);
      const std::vector<double> expected = layer.expected(130);
      for (const std::vector<Piece>& pieces : steps) {
        // A slot's next sequence must see nothing of its last.
        if (&pieces == &steps.back()) layer.restart(2);
        for (std::size_t i = 0; const std::vector<double>& y : layer.step(pieces, false)) {
          const std::size_t end =
              std::size_t{1} * layer.position(pieces[i++].slot) * heads.value_size();
          expect_close(y, std::span(expected).subspan(end - y.size(), y.size()), dtype);
        }
      }
    }
  }
}

TEST_P(DeltaRule, BatchInvariantBitsDoNotDependOnTheSteps) {
  for (const DType dtype : kFloatTypes) {
    Layer layer({1, 2, 128, 128}, 4, dtype);
    std::vector<double> in_steps;
    for (const int count : {1, 30, 1, 2, 45, 1}) {
      const std::vector<double> y = layer.step({{2, 1}, {0, count}}, true).back();
      in_steps.insert(in_steps.end(), y.begin(), y.end());
    }
    EXPECT_TRUE(in_steps == layer.step({{1, 80}}, true).front()) << to_string(dtype);
  }
}

}  // namespace
}  // namespace switchglu::test
