#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "model/pass.h"

namespace switchglu::model {

/// Runs steps of a model. It owns all that they change: the cache, the activations and a stream.
/// Who has which of the cache's pages is the caller's business.
class Decoder {
 public:
  /// Refuses a cache that does not fit.
  Decoder(std::shared_ptr<const Network> network, int pages, int sequences, const Options& options);

  /// The cache's bytes for one page.
  static std::size_t page_bytes(const Network& network);
  /// The bytes of a decoder's cache and scratch memory together.
  static std::size_t total_bytes(const Network& network, int pages, int sequences,
                                 const Options& options);

  /// Gives a token for each piece that has a draw. The pieces are of different sequences, with at
  /// most `step_tokens` together.
  std::span<const int> run(std::span<const Piece> pieces);
  /// Those of the last step's first draw.
  std::vector<float> logits();

  [[nodiscard]] const Network& network() const { return *network_; }
  [[nodiscard]] int step_tokens() const { return most_.tokens; }
  [[nodiscard]] int max_length() const { return max_length_; }
  [[nodiscard]] std::size_t cache_bytes() const { return most_.pages * page_bytes(*network_); }
  [[nodiscard]] std::size_t scratch_bytes() const;
  [[nodiscard]] const Profile& profile() const { return profiler_.profile(); }

 private:
  /// What lies in the scratch memory.
  struct Parts {
    Parts(void* buffer, const Network& network, const StepSize& most, const Options& options);

    Rotation::Turn* turns;
    void* step;
    void* activations;
    std::size_t bytes;
  };

  void extend_rope_table(std::span<const Piece> pieces);
  void trace(int tokens) const;

  std::shared_ptr<const Network> network_;
  Options options_;  ///< without `trace`, which a recording could not repeat
  bool traces_;
  int max_length_;
  StepSize most_;
  std::shared_ptr<void> scratch_, cache_;
  Parts parts_;
  Activations arrays_;
  std::unique_ptr<Stream> stream_;
  std::shared_ptr<void> host_step_, drawn_;
  Profiler profiler_;
  int rope_positions_ = 0;  ///< that `parts_.turns` holds so far
  /// Of decoding, by the number of sequences and whether any is penalized.
  std::map<std::pair<int, bool>, Stream::Work> recordings_;
};

/// Refuses an empty prompt, an id that is not in the vocabulary, and more than `most` of them.
void check_prompt(std::span<const int> prompt, int vocabulary, int most);

}  // namespace switchglu::model
