#pragma once

// The experts' operator: packed weights, a call, and the plan for it. A *pair* is one token with
// one of its `top_k` experts, and has the number token * top_k + k.

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/floats.h"
#include "formats/matrix.h"
#include "switchglu/plan.h"

namespace switchglu {

/// A chunk of a call has at most this many pairs. Offsets into its rows still need 64 bits.
inline constexpr int kMaxChunkPairs = 1 << 15;

/// Stands for an id that is out of range. A pair with such an expert contributes zero.
inline constexpr int kNoId = -1;

/// The caller's 32- or 64-bit integers, signed or not.
struct Ids {
  const void* data = nullptr;
  bool wide = false;

  /// Read as unsigned, a negative id is above every count.
  [[nodiscard]] SWITCHGLU_INLINE std::uint64_t at(std::uint64_t index) const {
    return wide ? static_cast<const std::uint64_t*>(data)[index]
                : static_cast<const std::uint32_t*>(data)[index];
  }

  /// Returns id number `index` if it lies in [0, count), and otherwise `kNoId`.
  [[nodiscard]] SWITCHGLU_INLINE int below(int count, std::int64_t index) const {
    return checked(at(index), count);
  }

  SWITCHGLU_INLINE static int checked(std::uint64_t id, int count) {
    return id < static_cast<std::uint64_t>(count) ? static_cast<int>(id) : kNoId;
  }
};

/// A table that renumbers ids. Without entries it leaves them as they are.
struct IdMap {
  Ids entries = {};
  int size = 0;

  /// An id outside the table reads no entry, and stays above every count.
  SWITCHGLU_INLINE std::uint64_t operator()(std::uint64_t id) const {
    if (size == 0) return id;
    return id < static_cast<std::uint64_t>(size) ? entries.at(id) : UINT64_MAX;
  }
};

/// Which experts each token goes to: `topk_ids` and `topk_weights`, as vLLM calls them.
struct Routing {
  Ids ids = {};                  ///< null where there is one matrix for every token
  const void* scores = nullptr;  ///< null where each pair's own row is wanted
  DType score_type = DType::kFloat32;
  int tokens = 0;
  int top_k = 0;
  int experts = 0;
  IdMap expert_map = {};  ///< the caller's, from a model's ids to the layer's
  IdMap slot_map = {};    ///< from the layer's ids to those of one of its several banks

  [[nodiscard]] SWITCHGLU_INLINE int pairs() const { return tokens * top_k; }

  [[nodiscard]] SWITCHGLU_INLINE int expert(int pair) const {
    return expert_of(ids.data == nullptr ? 0 : ids.at(pair));
  }
  [[nodiscard]] SWITCHGLU_INLINE int expert_of(std::uint64_t id) const {
    return Ids::checked(slot_map(expert_map(id)), experts);
  }

  /// The score may be anything, NaN included, where the pair has no expert.
  [[nodiscard]] SWITCHGLU_INLINE float score(int pair) const {
    if (scores == nullptr) return 1;
    return visit_float(score_type,
                       [&]<class T>(T) { return to_float(static_cast<const T*>(scores)[pair]); });
  }
};

/// One projection of some experts, in its device's own layout. The pointers are into the first
/// expert's slot.
struct PackedMatrix {
  MatrixSpec spec;
  const std::byte* data = nullptr;
  std::int64_t slot_bytes = 0;  ///< the stride from one expert to the next
  /// An act-order permutation. The layers apply it to the input, so the back ends ignore it.
  const std::int32_t* column_order = nullptr;
};

/// Experts of one format. Each is one contiguous blob in a *slot*, so one copy moves an expert:
///
///     slot 0  | gate | up | down |  slot 1  | gate | up | down |  ...
///
/// Without a gate, a slot holds only up and down, and `gate` and `up` point to the same bytes.
struct ExpertBank {
  PackedMatrix gate, up, down;
  Activation activation;
  /// Each of the layer's experts' slots, or `kNoId` for one that is elsewhere. It is null where the
  /// bank holds them all in order. The layers put it in the routing, so the back ends ignore it.
  const std::int32_t* slot_of_expert = nullptr;

  /// Returns the same over other memory, whose first slot starts at `slots`.
  [[nodiscard]] ExpertBank at(const std::byte* slots) const {
    ExpertBank moved = *this;
    for (PackedMatrix* matrix : {&moved.gate, &moved.up, &moved.down}) {
      const auto* order = reinterpret_cast<const std::byte*>(matrix->column_order);
      if (order != nullptr)
        matrix->column_order = reinterpret_cast<const std::int32_t*>(slots + (order - gate.data));
      matrix->data = slots + (matrix->data - gate.data);
    }
    return moved;
  }
  [[nodiscard]] GluSpec spec() const { return {gate.spec, up.spec, down.spec, activation}; }
};

/// A fused add and RMSNorm between GEMMs of a few tokens, which costs no launch. A norm's factor
/// commutes with a GEMM, so no block needs a whole row:
///
///     the GEMM before    residual += y_scale * y;  x = weights * residual;  sums its squares
///     the GEMMs after    multiply their sums by 1 / rms(residual)
///
/// float16 lacks the range for such an x. The residual, the weights and x are aligned to 16 bytes.
struct DeferredNorm {
  static constexpr int kMaxTokens = 8;
  static constexpr int kRunColumns = 16;  ///< that share a sum of squares

  float* residual = nullptr;  ///< null for no norm
  int columns = 0;            ///< a multiple of `kRunColumns`
  float y_scale = 1;
  const float* weights = nullptr;
  float epsilon = 0;
  void* x = nullptr;
  float* squares = nullptr;  ///< [token][run]

  SWITCHGLU_INLINE explicit operator bool() const { return residual != nullptr; }
};

/// The norm that a GEMM's input still lacks, and the one that takes its result in the place of y.
struct DeferredNorms {
  DeferredNorm input = {}, output = {};
};

/// One chunk of a call, with at least one token. Planning reads only its type and counts.
struct ExpertCall {
  DType dtype = DType::kFloat32;  ///< of x and y, which are aligned only to their elements
  Routing routing = {};
  const void* x = nullptr;
  /// Whether x has a row for each pair, not each token. A GLU's has if its gate is permuted.
  bool x_per_pair = false;
  const void* up_x = nullptr;  ///< up's rows where they differ from gate's, on the unfused path
  void* y = nullptr;           ///< a row for each token with scores, and for each pair without
  DeferredNorms norms = {};    ///< only for a plan that `defers_norms`
};

/// How a call runs. Unlike the public `Plan`, it takes no allocation to make.
struct CallPlan {
  Path path = Path::kFused;
  int kernel = 0;  ///< in the back end's own numbering
  std::string_view kernel_name = {};
  std::string_view reason = {};
  int chunk_tokens = 0;
  /// Enough for a chunk, and for one with fewer tokens or a narrower type.
  std::size_t workspace_bytes = 0;
  /// Whether the call takes `DeferredNorms`. A dense GEMM of as many tokens then does too.
  bool defers_norms = false;
};

/// A dense GEMM: one matrix for every token, of which there are from 1 to `kMaxChunkPairs`.
struct Gemm {
  PackedMatrix weights;
  int tokens = 0;
  DType dtype = DType::kFloat32;
  const void* x = nullptr;  ///< aligned only to its elements, like y
  void* y = nullptr;
  DType y_type = dtype;                ///< or float32
  const PackedMatrix* next = nullptr;  ///< a prefetch hint: weights that will be read soon after
  DeferredNorms norms = {};
  /// Whether the operator before is a GEMM of the same x, so that this one need not wait for it.
  bool shares_input = false;

  /// Returns the same GEMM as a call of a layer that has one expert.
  [[nodiscard]] ExpertCall call() const {
    return {.dtype = dtype,
            .routing = {.tokens = tokens, .top_k = 1, .experts = 1},
            .x = x,
            .y = y,
            .norms = norms};
  }
};

}  // namespace switchglu
