#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "switchglu/load_options.h"
#include "switchglu/plan.h"
#include "switchglu/quantize.h"

namespace switchglu {

struct ModelOptions {
  Device device = {};
  /// Of the activations and the cache. Unset, float32 on the CPU and the checkpoint's on a GPU.
  std::optional<DType> dtype = {};
  /// Quantizes an unquantized checkpoint while it loads, but for its routers.
  std::optional<Quantization> quantization = {};
  /// Makes a sequence's logits independent, bit for bit, of the other sequences.
  bool batch_invariant = false;
  /// Called after each layer.
  std::function<void(int loaded, int layers)> progress = {};
  /// With 8, the experts quantize their activations in calls where that is quicker. `plan` says
  /// when.
  std::optional<int> act_bits = {};
  /// The most bytes of a GPU that the model and its batchers take, with the process's CUDA context.
  std::optional<std::size_t> gpu_memory = {};
};

/// Where a model's weights go. Its routed experts stay in host memory if a GPU lacks room for them,
/// and each batcher then caches some in all the room that it has left.
struct Placement {
  std::size_t device_bytes = 0;  ///< with any room through which those experts pass
  std::size_t host_bytes = 0;    ///< of those experts, or 0
  std::size_t spare_bytes = 0;   ///< that the device has left for the caches
};

/// The penalties and biases apply first, and then the others in this order. What is unset comes
/// from generation_config.json.
struct Sampling {
  std::optional<float> temperature = {};  ///< from 0, which takes the likeliest token, to 100
  std::optional<int> top_k = {};          ///< 0 keeps all
  std::optional<float> top_p = {};
  std::optional<float> min_p = {};
  std::optional<std::uint64_t> seed = {};  ///< random if unset
  /// From 0.01 to 100. It divides the positive logits, and multiplies the negative ones, of the
  /// tokens that are in the prompt or have been generated.
  std::optional<float> repetition_penalty = {};
  /// From -2 to 2. A token that has been generated loses the first once, and the second each time.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  /// From -100 to 100, for at most `kMaxBiases` tokens.
  std::map<int, float> logit_bias = {};

  static constexpr int kMaxBiases = 1024;
};

struct Generation {
  std::vector<int> prompt;
  /// It ends sooner at an end token, where the context does, or when memory holds no more.
  int max_tokens = 256;
  Sampling sampling = {};
  bool ignore_eos = false;

  // The rest is for a `Batcher`.

  /// Asks for each new token's log-probability, and for those of so many likeliest, up to 20.
  std::optional<int> log_probs = {};
  /// Asks for the same of the prompt's tokens after its first.
  bool scores_prompt = false;
  /// Restricts the first new token as `Batcher::allow` does, unless it is empty.
  std::vector<std::uint32_t> allowed = {};
  /// Only sequences with the same salt share a prefix. Unset, this one shares none.
  std::optional<std::string> cache_salt = std::string();
};

/// A whole language model. It is immutable, and copies share its weights.
class Model {
 public:
  /// Estimates what `load` would do, from the checkpoint's headers.
  static Placement place(const std::filesystem::path& path, const ModelOptions& options = {});
  /// Loads a checkpoint folder or a GGUF file. Refuses an unknown family, and a model that fits in
  /// no way.
  static Model load(const std::filesystem::path& path, const ModelOptions& options = {});
  /// `config` is the text of config.json.
  static Model from_weights(const Weights& weights, std::string_view config,
                            const ModelOptions& options = {});

  /// Returns the new ids, with any end token. For several sequences, or for streaming, see
  /// `Batcher`.
  [[nodiscard]] std::vector<int> generate(
      const Generation& generation, const Options& options = Options::from_environment()) const;
  /// At the last position.
  [[nodiscard]] std::vector<float> logits(
      std::span<const int> prompt, const Options& options = Options::from_environment()) const;

  /// Returns what the MTP head predicts for the same token, from the prompt's last token and the
  /// model's hidden states before it.
  [[nodiscard]] std::vector<float> draft_logits(
      std::span<const int> prompt, const Options& options = Options::from_environment()) const;

  /// Returns what each layer's block does in a step of so many tokens.
  [[nodiscard]] std::vector<Plan> plan(std::int64_t tokens,
                                       const Options& options = Options::from_environment()) const;

  /// Returns the `model_type`, such as "qwen3_moe".
  [[nodiscard]] std::string_view family() const;
  [[nodiscard]] int vocab_size() const;
  [[nodiscard]] int context_length() const;
  [[nodiscard]] std::vector<int> eos_ids() const;
  /// The settings in generation_config.json that `generate` does not follow, such as "num_beams".
  [[nodiscard]] std::vector<std::string> ignored_settings() const;
  /// Whether the checkpoint has a multi-token prediction head, which then makes the drafts. It is
  /// loaded when it is first needed, and `weight_bytes` leaves it out.
  [[nodiscard]] bool has_mtp_head() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] std::size_t weight_bytes() const;
  /// The part of them that is in host memory, though the model is on a GPU.
  [[nodiscard]] std::size_t host_bytes() const;
  /// The part of them that one token reads.
  [[nodiscard]] std::size_t token_bytes() const;

 private:
  friend class Batcher;
  friend class LogitReader;
  struct State;
  explicit Model(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

/// Gives the logits at each position of a prompt, in blocks that keep the memory bounded.
class LogitReader {
 public:
  static constexpr int kMostRows = 256;

  /// The positions before `first` are only context.
  LogitReader(const Model& model, std::span<const int> prompt, int first = 0,
              const Options& options = Options::from_environment());

  /// Returns [rows, vocab_size] for the next `kMostRows` positions, or for those that are left.
  [[nodiscard]] std::vector<float> next();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace switchglu
