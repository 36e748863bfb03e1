#pragma once

// Attention for some rows that share a head of keys, a page at a time, with a running softmax.
//
// A page's keys are stored [column][token] and its values [token][column], so both products
// broadcast from a row and run along vectors of the page. A position that a row does not see adds
// exactly nothing, so its bits do not depend on the rows beside it.

#include <algorithm>
#include <array>
#include <cfloat>

#include "backend/attention.h"
#include "core/arithmetic.h"
#include "cpu/kernels/activate.h"

namespace switchglu::cpu {

template <class Simd, class X>
class Attender {
  static constexpr int kLanes = Simd::kLanes;
  static constexpr int kMostVectors = Simd::kRegisters / 8;
  static_assert(kHeadGranule % kLanes == 0 && kPageTokens <= kMaxHeadSize);

  struct alignas(kCacheLine) Row : std::array<float, kMaxHeadSize> {};

 public:
  Attender(const Attention& attention, const Stretch& stretch, int key_head, int first, int count)
      : attention_(attention),
        stretch_(stretch),
        key_head_(key_head),
        first_(first),
        count_(count) {}

  void run() {
    // The last row stands in for any that a strip lacks.
    for (int row = 0; row < round_up(count_, kAttentionStrip); ++row) {
      const X* query = static_cast<const X*>(attention_.queries) + row_at(row);
      for (int i = 0; i < size_; i += kLanes) {
        store<Simd>(&queries_[row][i], load_as_floats<Simd, X>(query + i) * attention_.scale);
        store<Simd>(&sums_[row][i], Floats<Simd>{});
      }
      // A sink is a logit that has already been seen.
      const float* sinks = attention_.sinks;
      tops_[row] = sinks == nullptr ? -FLT_MAX : sinks[attention_.head_of(key_head_, row_of(row))];
      totals_[row] = sinks == nullptr ? 0 : 1;
    }
    const int last_page = position(count_ - 1) / kPageTokens;
    for (int page = attention_.first_seen(position(0)) / kPageTokens; page <= last_page; ++page) {
      for (int row = 0; row < count_; row += kAttentionStrip) add_page(page, row);
    }
    for (int row = 0; row < count_; ++row) {
      X* y = static_cast<X*>(attention_.y) + row_at(row);
      for (int i = 0; i < size_; i += kLanes) {
        store_as<Simd>(y + i, load<Simd>(&sums_[row][i]) / totals_[row]);
      }
    }
  }

 private:
  [[nodiscard]] int row_of(int row) const { return first_ + std::min(row, count_ - 1); }
  [[nodiscard]] int row_at(int row) const {
    return attention_.row_at(stretch_, key_head_, row_of(row));
  }
  [[nodiscard]] int position(int row) const {
    return attention_.position_of(stretch_, row_of(row));
  }

  void add_page(int number, int first_row) {
    const int start = number * kPageTokens;
    const int tokens =
        std::min(position(first_row + kAttentionStrip - 1) - start + 1, +kPageTokens);
    if (tokens <= 0) return;
    const int page = attention_.pages[stretch_.pages_at + number];
    std::array<Row, kAttentionStrip> weights;
    multiply<false>(&queries_[first_row], size_, attention_.cache.keys<X>(page, key_head_),
                    kPageTokens, weights.data());
    for (int i = 0; i < kAttentionStrip; ++i) weigh(weights[i], first_row + i, start);
    multiply<true>(weights.data(), tokens, attention_.cache.values<X>(page, key_head_), size_,
                   &sums_[first_row]);
  }

  /// Turns a row's logits for the page at position `start` into weights, and rescales its sums.
  void weigh(Row& logits, int row, int start) {
    const auto lowest = static_cast<float>(attention_.first_seen(position(row)) - start);
    const auto highest = static_cast<float>(position(row) - start);
    Floats<Simd> lanes{};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = static_cast<float>(lane);
    const auto if_seen = [&](int first, Floats<Simd> values, float otherwise) {
      const Floats<Simd> at = lanes + static_cast<float>(first);
      return ((at >= lowest) & (at <= highest)) ? values : broadcast<Simd>(otherwise);
    };

    Floats<Simd> tops = broadcast<Simd>(tops_[row]);
    for (int i = 0; i < kPageTokens; i += kLanes) {
      const Floats<Simd> seen = if_seen(i, load<Simd>(&logits[i]), -FLT_MAX);
      tops = seen > tops ? seen : tops;
    }
    float top = tops[0];
    for (int lane = 1; lane < kLanes; ++lane) top = top < tops[lane] ? tops[lane] : top;

    Floats<Simd> totals{};
    for (int i = 0; i < kPageTokens; i += kLanes) {
      const Floats<Simd> below = load<Simd>(&logits[i]) - top;
      // Tiny weights would make subnormal products, which are slow.
      const Floats<Simd> kept = below < -kMostNats ? Floats<Simd>{} : exponential<Simd>(below);
      const Floats<Simd> weights = if_seen(i, kept, 0);
      store<Simd>(&logits[i], weights);
      totals += weights;
    }
    if (const float rise = top - tops_[row]; rise > 0) {
      const float decay = rise > kMostNats ? 0 : exponential<Simd>(broadcast<Simd>(-rise))[0];
      for (int i = 0; i < size_; i += kLanes) {
        store<Simd>(&sums_[row][i], load<Simd>(&sums_[row][i]) * decay);
      }
      totals_[row] *= decay;
      tops_[row] = top;
    }
    for (int lane = 0; lane < kLanes; ++lane) totals_[row] += totals[lane];
  }

  /// A strip of `out` becomes, or gains, that of `in` times the [depth][width] `matrix`.
  template <bool kAdds, int kVectors = kMostVectors>
  static void multiply(const Row* in, int depth, const X* matrix, int width, Row* out,
                       int column = 0) {
    for (; column + kVectors * kLanes <= width; column += kVectors * kLanes) {
      Floats<Simd> sums[kAttentionStrip * kVectors];
      const auto at = [&](int i) { return &out[i / kVectors][column + i % kVectors * kLanes]; };
#pragma GCC unroll 16
      for (int i = 0; i < kAttentionStrip * kVectors; ++i)
        sums[i] = kAdds ? load<Simd>(at(i)) : Floats<Simd>{};
      for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 16
        for (int i = 0; i < kAttentionStrip * kVectors; ++i) {
          const X* from = matrix + std::ptrdiff_t{k} * width + column + i % kVectors * kLanes;
          sums[i] = Simd::fma(broadcast<Simd>(in[i / kVectors][k]), load_as_floats<Simd, X>(from),
                              sums[i]);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kAttentionStrip * kVectors; ++i) store<Simd>(at(i), sums[i]);
    }
    if constexpr (kVectors > 1) multiply<kAdds, 1>(in, depth, matrix, width, out, column);
  }

  static constexpr float kMostNats = 50;

  const Attention& attention_;
  const Stretch& stretch_;
  const int size_ = attention_.cache.heads.size;
  const int key_head_, first_, count_;
  std::array<Row, kAttentionRows> queries_, sums_;
  std::array<float, kAttentionRows> tops_, totals_;
};

/// See `Kernels::attend`.
template <class Simd>
void attend(const Attention& attention, const Stretch& stretch, int key_head, int first,
            int count) {
  visit_float(attention.cache.dtype, [&]<class X>(X) {
    Attender<Simd, X>(attention, stretch, key_head, first, count).run();
  });
}

}  // namespace switchglu::cpu
