#pragma once

// FlashAttention for some rows that share a KV head: a page at a time, with an online softmax.
//
// A page's keys are stored [column][token] and its values [token][column], so both GEMMs
// broadcast from a row and run along vectors of the page. A position that a row does not see adds
// exactly nothing, so its bits do not depend on the rows beside it.
//
// Past its budget, indexed attention takes one token at a time. It gathers the selected keys into
// pages of its own, and so reads nothing of the others.

#include <algorithm>
#include <array>
#include <cfloat>

#include "core/common.h"
#include "cpu/ops/gated_activation.h"
#include "ops/attention.h"

namespace switchglu::cpu {

template <class Simd, class X>
class FlashAttention {
  static constexpr int kLanes = Simd::kLanes;
  static constexpr int kLineElements = kCacheLine / sizeof(X);
  static constexpr int kMaxVectors = Simd::kRegisters / 8;
  static_assert(kHeadDimMultiple % kLanes == 0 && kPageTokens <= kMaxHeadDim);

  /// The padding keeps the rows' starts out of each other's sets in the cache.
  struct alignas(kCacheLine) Row : std::array<float, kMaxHeadDim + kCacheLine / sizeof(float)> {};

 public:
  FlashAttention(const Attention& attention, const AttentionTask& task)
      : attention_(attention), task_(task) {}

  /// If it `gathers`, the tile is one token at its packed position.
  void run(bool gathers) {
    start();
    const int first = attention_.window_start(position(0)) / kPageTokens;
    const int pages = position(count_ - 1) / kPageTokens + 1 - first;
    const int end = first + pages * (task_.split + 1) / task_.splits;
    for (int page = first + pages * task_.split / task_.splits; page < end; ++page) {
      if (gathers) {
        add_selected(page);
        continue;
      }
      for (int row = 0; row < count_; row += kAttentionMicroRows) {
        add_page(page, std::min(page + 1, end - 1), row);
      }
    }
    for (int row = 0; row < count_; ++row) task_.splits == 1 ? write(row) : leave(row);
  }

 private:
  void start() {
    // The last row stands in for any that a microtile lacks.
    for (int row = 0; row < round_up(count_, kAttentionMicroRows); ++row) {
      const X* query = static_cast<const X*>(attention_.queries) + row_offset(row);
      for (int i = 0; i < size_; i += kLanes) {
        store<Simd>(&queries_[row][i], load_as_floats<Simd, X>(query + i) * attention_.scale);
        store<Simd>(&sums_[row][i], Floats<Simd>{});
      }
      // A sink is a logit that has already been seen.
      const float* sinks = task_.split == 0 ? attention_.sinks : nullptr;
      tops_[row] = sinks == nullptr ? -FLT_MAX : sinks[attention_.head_of(kv_head_, row_of(row))];
      totals_[row] = sinks == nullptr ? 0 : 1;
    }
  }

  void write(int row) const {
    X* y = static_cast<X*>(attention_.y) + row_offset(row);
    const X* gates =
        attention_.gates.data == nullptr
            ? nullptr
            : attention_.gates_of<X>(tile_.first + row_of(row) / attention_.cache.heads.group(),
                                     attention_.head_of(kv_head_, row_of(row)));
    for (int i = 0; i < size_; i += kLanes) {
      Floats<Simd> values = load<Simd>(&sums_[row][i]) / totals_[row];
      if (gates != nullptr) values *= Sigmoid<Simd>{}(load_as_floats<Simd, X>(gates + i));
      store_as<Simd>(y + i, values);
    }
  }

  void leave(int row) const {
    PartialRow& partial = task_.partials[row];
    for (int i = 0; i < size_; i += kLanes)
      store<Simd>(&partial.sums[i], load<Simd>(&sums_[row][i]));
    partial.top = tops_[row];
    partial.total = totals_[row];
  }

  [[nodiscard]] int row_of(int row) const { return task_.first + std::min(row, count_ - 1); }
  [[nodiscard]] int row_offset(int row) const {
    return attention_.row_offset(tile_, kv_head_, row_of(row));
  }
  [[nodiscard]] int position(int row) const { return attention_.position_of(tile_, row_of(row)); }

  void add_page(int number, int next_number, int first_row) {
    const int start = number * kPageTokens;
    const int tokens =
        std::min(position(first_row + kAttentionMicroRows - 1) - start + 1, +kPageTokens);
    if (tokens <= 0) return;
    const int* pages = attention_.pages + tile_.page_table;
    const X* keys = attention_.cache.keys<X>(pages[number], kv_head_);
    const X* values = attention_.cache.values<X>(pages[number], kv_head_);
    const X* next_keys = attention_.cache.keys<X>(pages[next_number], kv_head_);
    std::array<Row, kAttentionMicroRows> weights;
    multiply<false>(&queries_[first_row], 0, size_, keys, values, kPageTokens, weights.data());
    for (int i = 0; i < kAttentionMicroRows; ++i) weigh(weights[i], first_row + i, start);
    multiply<true>(weights.data(), 0, tokens, values, next_keys, size_, &sums_[first_row]);
  }

  /// Adds the selected positions that make up page `number` once they are packed.
  void add_selected(int number) {
    const KeySelection& selection = attention_.selection;
    const int start = number * kPageTokens;
    const int tokens = std::min(tile_.position - start + 1, +kPageTokens);
    const auto for_each_group = [&](const auto& visit) {
      for (int first = 0; first < tokens; first += selection.group_tokens()) {
        const int place = selection.place(tile_.first, start + first);
        visit(first, std::min(tokens - first, selection.group_tokens()), place / kPageTokens,
              place % kPageTokens);
      }
    };
    alignas(kCacheLine) std::array<X, kPageTokens * kMaxHeadDim> keys;
    if (tokens < kPageTokens) std::fill_n(keys.data(), kPageTokens * size_, X{});
    for_each_group([&](int first, int count, int page, int offset) {
      const X* from = attention_.cache.keys<X>(page, kv_head_) + offset;
      constexpr int kUsual = 4;  // A constant size makes each copy one instruction.
      for (int i = 0; i < size_ * kPageTokens; i += kPageTokens) {
        if (count == kUsual) {
          memcpy(&keys[first + i], from + i, kUsual * sizeof(X));
        } else {
          memcpy(&keys[first + i], from + i, count * sizeof(X));
        }
      }
    });
    for (int row = 0; row < count_; row += kAttentionMicroRows) {
      std::array<Row, kAttentionMicroRows> weights;
      multiply<false>(&queries_[row], 0, size_, keys.data(), keys.data(), kPageTokens,
                      weights.data());
      for (int i = 0; i < kAttentionMicroRows; ++i) weigh(weights[i], row + i, start);
      for_each_group([&](int first, int count, int page, int offset) {
        const X* values = attention_.cache.values<X>(page, kv_head_) + offset * size_;
        multiply<true>(weights.data(), first, count, values, values, size_, &sums_[row]);
      });
    }
  }

  /// Turns a row's logits for the page at position `start` into weights, and rescales its sums.
  void weigh(Row& logits, int row, int start) {
    const auto lowest = static_cast<float>(attention_.window_start(position(row)) - start);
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
      const Floats<Simd> kept = below < -kMaxNats ? Floats<Simd>{} : exponential<Simd>(below);
      const Floats<Simd> weights = if_seen(i, kept, 0);
      store<Simd>(&logits[i], weights);
      totals += weights;
    }
    if (const float rise = top - tops_[row]; rise > 0) {
      const float decay = rise > kMaxNats ? 0 : exponential<Simd>(broadcast<Simd>(-rise))[0];
      for (int i = 0; i < size_; i += kLanes) {
        store<Simd>(&sums_[row][i], load<Simd>(&sums_[row][i]) * decay);
      }
      totals_[row] *= decay;
      tops_[row] = top;
    }
    for (int lane = 0; lane < kLanes; ++lane) totals_[row] += totals[lane];
  }

  /// Computes out = in x matrix, or adds that to `out`, for `kAttentionMicroRows` rows from
  /// their column `first_k` on, and a [k_size][n_size] `matrix`. It prefetches as much of the
  /// `next` matrix.
  template <bool kAdds, int kVectors = kMaxVectors>
  static void multiply(const Row* in, int first_k, int k_size, const X* matrix, const X* next,
                       int n_size, Row* out, int column = 0) {
    for (; column + kVectors * kLanes <= n_size; column += kVectors * kLanes) {
      Floats<Simd> sums[kAttentionMicroRows * kVectors];
      const auto at = [&](int i) { return &out[i / kVectors][column + i % kVectors * kLanes]; };
#pragma GCC unroll 16
      for (int i = 0; i < kAttentionMicroRows * kVectors; ++i)
        sums[i] = kAdds ? load<Simd>(at(i)) : Floats<Simd>{};
      for (int k = 0; k < k_size; ++k) {
        const std::ptrdiff_t start = std::ptrdiff_t{k} * n_size + column;
        for (int i = 0; i < kVectors * kLanes; i += kLineElements) {
          __builtin_prefetch(next + start + i, 0, 2);
        }
#pragma GCC unroll 16
        for (int i = 0; i < kAttentionMicroRows * kVectors; ++i) {
          const X* from = matrix + start + i % kVectors * kLanes;
          sums[i] = Simd::fma(broadcast<Simd>(in[i / kVectors][first_k + k]),
                              load_as_floats<Simd, X>(from), sums[i]);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kAttentionMicroRows * kVectors; ++i) store<Simd>(at(i), sums[i]);
    }
    if constexpr (kVectors > 1)
      multiply<kAdds, 1>(in, first_k, k_size, matrix, next, n_size, out, column);
  }

  static constexpr float kMaxNats = 50;

  const Attention& attention_;
  const AttentionTask& task_;
  const QueryTile& tile_ = task_.tile;
  const int size_ = attention_.cache.heads.head_dim;
  const int kv_head_ = task_.kv_head, count_ = task_.count;
  std::array<Row, kAttentionRows> queries_, sums_;
  std::array<float, kAttentionRows> tops_, totals_;
};

/// See `Kernels::attend`.
template <class Simd>
void attend(const Attention& attention, const AttentionTask& task) {
  visit_float(attention.cache.dtype, [&]<class X>(X) {
    const KeySelection& selection = attention.selection;
    const int end = task.first + task.count;
    const int last = attention.position_of(task.tile, end - 1);
    if (selection.packed_position(last) == last)
      return FlashAttention<Simd, X>(attention, task).run(false);
    const int group = attention.cache.heads.group();
    for (int row = task.first; row < end; row += group - row % group) {
      const QueryTile token{task.tile.first + row / group, 1,
                            selection.packed_position(attention.position_of(task.tile, row)), 0};
      const AttentionTask own{
          token,      task.kv_head, row % group,  std::min(end - row, group - row % group),
          task.split, task.splits,  task.partials};
      FlashAttention<Simd, X>(attention, own).run(true);
    }
  });
}

}  // namespace switchglu::cpu
