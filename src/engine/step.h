#pragma once

// What the host tells the device about one step.

#include <cstddef>
#include <span>
#include <vector>

#include "engine/cache.h"
#include "engine/sampler.h"
#include "nn/decoder/decoder.h"
#include "ops/log_probs.h"

namespace switchglu::engine {

/// How one token is to be sampled.
struct SampleRow {
  SamplingParams params;
  Penalty penalty;
};

/// The next tokens of one sequence.
struct Chunk {
  std::span<const int> ids;
  int position = 0;                        ///< of the first; the cache has all before it
  const Allocation* allocation = nullptr;  ///< with room for them
  /// A successor is sampled for so many of its last tokens.
  std::vector<SampleRow> samples = {};
  /// The logits of `scored` positions from `first_scored` on are wanted too.
  int first_scored = 0;
  int scored = 0;
  /// If log-probabilities are wanted, this is `LogProbs::Row::top`. They are those of the sampled
  /// tokens, and of the `targets`, which follow the scored positions.
  int top = LogProbs::kUnwanted;
  std::span<const int> targets = {};
  /// The whole sequence, up to the last of these tokens. Only n-grams need it.
  std::span<const int> sequence = {};
  /// Where the recurrent state goes after each token but the first, if those are a draft. No chunk
  /// of such a step may be a prompt's.
  std::span<const int> draft_slots = {};
  /// For an MTP head: the token of the last pass whose hidden state goes with the first of these.
  int hidden_row = 0;

  [[nodiscard]] int count() const { return static_cast<int>(ids.size()); }
};

/// What the runner does in one step.
///
/// While every sequence is decoding, it may *run ahead*: it starts the next step's forward pass on
/// the tokens that it samples, before the host has seen them. The next step then only samples, with
/// the penalties and masks that the host has worked out meanwhile.
struct StepPlan {
  std::vector<Chunk> chunks;
  std::vector<CacheCopy> copies = {};  ///< to make first
  bool only_samples = false;           ///< since the last step has run the chunks ahead
  std::vector<Chunk> ahead = {};       ///< none, or one for each chunk, whose id is not read
};

/// A step's arrays, over a buffer on the host or the device. The lengths of the page tables and of
/// the penalties move no array, so that one CUDA graph serves all steps that decode as many
/// sequences. The rows of logits are first those that are sampled, and then the scored ones.
struct Step {
  struct Size {
    nn::Batch batch;  ///< only its counts
    int samples = 0;
    int pages = 0;          ///< in the tables of both pools
    int penalty_words = 0;  ///< of all the sequences together
    bool has_log_probs = false;
    bool has_draft_slots = false;

    /// If it `splits_short_tiles`, each token of the first short chunks has a query tile of its
    /// own.
    static Size of(std::span<const Chunk> chunks, bool splits_short_tiles);
    [[nodiscard]] bool is_decoding() const {
      return batch.decode_tokens == batch.tokens && samples == batch.tokens;
    }
  };

  Step(void* buffer, const Size& size, const nn::Decoder& decoder);
  /// Fills a buffer on the host.
  void fill(std::span<const Chunk> chunks, const nn::Decoder& decoder) const;

  Size size;
  nn::Batch batch;  ///< whose page tables are followed by the penalties' lists
  SamplingParams* sampling;
  Penalties::Row* penalties;  ///< one for each sample, if any is penalized
  LogProbs::Row* log_probs;   ///< one for each row of logits, if any has them
  std::size_t bytes;

 private:
  void fill_logit_rows(std::span<const Chunk> chunks) const;
};

}  // namespace switchglu::engine
