#pragma once

// What the parts of a model share in a forward pass.

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "core/arena.h"
#include "families/model_spec.h"
#include "ops/backend.h"
#include "ops/top_k.h"

namespace switchglu::nn {

class ExpertCache;

/// The size of the state that sequences keep between steps.
struct CacheShape {
  int pages = 0;         ///< of each layer whose attention sees the whole sequence
  int window_pages = 0;  ///< of each layer with a sliding window
  int slots = 0;  ///< of each recurrent layer: one for each sequence, snapshot or drafted token
  int max_length = 0;         ///< of a sequence
  bool takes_drafts = false;  ///< whose tokens may be rejected
};

/// The cache's three kinds of numbered unit.
enum class CachePool : std::uint8_t { kPages, kWindowPages, kSlots };

/// One layer's part of every unit of a pool.
struct StateArray {
  CachePool pool;
  std::byte* data;
  std::size_t unit_bytes;
};

/// Carves the layers' state from the cache.
class CacheArena {
 public:
  /// Any list of `arrays` gets each one that is taken.
  CacheArena(void* cache, const CacheShape& shape, std::vector<StateArray>* arrays = nullptr)
      : arena_(cache), units_{shape.pages, shape.window_pages, shape.slots}, arrays_(arrays) {}

  /// Takes `count` elements for each unit of the pool.
  void* take(CachePool pool, std::int64_t count, DType dtype) {
    const std::int64_t bytes = count * static_cast<int>(size_of(dtype));
    auto* data = arena_.take<std::byte>(bytes * units_[static_cast<int>(pool)]);
    if (arrays_ != nullptr && bytes > 0)
      arrays_->push_back({pool, data, static_cast<std::size_t>(bytes)});
    return data;
  }
  [[nodiscard]] std::size_t used() const { return arena_.used(); }

 private:
  Arena arena_;
  std::array<int, 3> units_;
  std::vector<StateArray>* arrays_;
};

/// Where a step's tokens lie in one of the two pools of pages.
struct Paging {
  RopeAppend::Token* positions = nullptr;
  QueryTile* tiles = nullptr;
};

/// The tokens of one step, as arrays on the device.
struct Batch {
  int tokens = 0;
  int sequences = 0;
  int tile_count = 0;
  int decode_tokens = 0;  ///< sequences with one new token, ahead of any with more
  /// This many leading tokens have a query tile each. They include all decode tokens.
  int token_tiles = 0;
  int logit_count = 0;
  ShortTiles short_tiles = {};
  int* ids = nullptr;
  Segment* segment_list = nullptr;
  int* token_segments = nullptr;
  int* draft_slots = nullptr;  ///< see `Segments`
  int* hidden_rows = nullptr;  ///< for an MTP head: each token's row of `Forward::hidden`
  Paging full = {}, windowed = {};
  int* logit_rows = nullptr;    ///< the tokens whose logits are wanted
  std::byte* ngrams = nullptr;  ///< [table][token]: the rows that the host has looked up
  /// The runner appends the penalties' lists, so that only one array has a varying length and no
  /// address changes under a CUDA graph.
  int* page_tables = nullptr;

  [[nodiscard]] Segments segments() const {
    return {sequences, tokens, decode_tokens, segment_list, token_segments, draft_slots};
  }
};

/// Is told of a forward pass's stages as they are enqueued. What follows the last layer is the
/// head.
class Observer {
 public:
  enum class Stage : std::uint8_t { kMixer, kRouter, kExperts };

  virtual ~Observer() = default;
  virtual void begin(Stage stage, int layer) = 0;
  virtual void routed(int layer, const TopKOutput& routing, int tokens) = 0;
};

struct Forward {
  const Backend& backend;
  OpContext context;
  DType dtype;
  Batch batch;
  CacheShape cache = {};
  std::span<const Rotary> ropes = {};  ///< one for each of the spec's
  Observer* observer = nullptr;
  /// [token][stream][hidden], or null. The pass leaves its last hidden states here. An MTP head
  /// first reads those of the pass before.
  float* hidden = nullptr;
  /// Whether the pass is only for an MTP head's keys and values. It leaves `hidden` as it is.
  bool only_appends = false;
  ExpertCache* expert_cache = nullptr;  ///< for a model whose experts are in host memory

  void begin(Observer::Stage stage, int layer) const {
    if (observer != nullptr) observer->begin(stage, layer);
  }
  template <class Op>
  void run(const Op& op) const {
    backend.run(op, context);
  }
  /// Takes `count` activations.
  std::byte* take(Arena& arena, std::int64_t count) const {
    return arena.take<std::byte>(count * static_cast<int>(size_of(dtype)));
  }
  /// Takes activations for each token.
  std::byte* take_rows(Arena& arena, std::int64_t columns) const {
    return take(arena, batch.tokens * columns);
  }
  /// Returns this with what an arena over its workspace has left.
  [[nodiscard]] Forward after(Arena& arena) const {
    Forward rest = *this;
    rest.context.workspace = arena.take<std::byte>(0);
    return rest;
  }
};

/// What passes from one part of a model to the next.
struct Residual {
  float* values = nullptr;  ///< [token][stream][hidden]
  void* x = nullptr;        ///< the next part's input
  void* y = nullptr;        ///< its result
  /// Experts beside an MLP have an input and a result of their own, and their router an input.
  void *experts_x = nullptr, *experts_y = nullptr, *router_x = nullptr;
  float* injections = nullptr;  ///< [token][stream]: what each stream will take of y
  bool has_result = false;      ///< whether y still has to be added
  DeferredNorms norms = {};     ///< that the part takes over from the connections around it
  float* squares = nullptr;     ///< for those
  bool is_projected = false;    ///< whether a chain has run the next mixer's input projection
  // These are for the pass's next `GemvChain`.
  std::byte* exchange = nullptr;
  int chains = 0;
};

}  // namespace switchglu::nn
