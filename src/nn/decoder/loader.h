#pragma once

// A checkpoint's tensors as the parts of a model, validated, and quantized if that is asked for.

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/import_block.h"
#include "checkpoint/ngram_table.h"
#include "families/model_spec.h"
#include "nn/packing.h"
#include "nn/quantization.h"
#include "switchglu/model.h"

namespace switchglu::nn {

struct StoredFeedForward {
  std::optional<StoredGlu> mlp = {};
  std::optional<StoredBlock> moe = {};
};

class LayerTensors;

/// What it returns points into the checkpoint.
class Loader {
 public:
  /// Refuses a tensor of the text model for which its family has no place.
  Loader(const Checkpoint& checkpoint, const ModelOptions& options);

  /// Returns a loader of the checkpoint's MTP head, as a model of one layer, if it has one.
  [[nodiscard]] std::optional<Loader> mtp_head() const;

  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }
  [[nodiscard]] const ModelSpec& spec() const { return spec_; }
  struct Sizes {
    std::size_t all = 0;
    std::size_t routed_experts = 0;
  };
  /// Returns about what the parts will take once they are packed.
  [[nodiscard]] Sizes estimate_bytes() const;
  /// Returns the type of the norms.
  [[nodiscard]] DType dtype() const;

  [[nodiscard]] StoredProjection embedding() const;
  /// Returns nothing where the head is the embedding.
  [[nodiscard]] std::optional<StoredProjection> head() const;
  /// The layer after the last has the tensors that lead to the head.
  [[nodiscard]] LayerTensors layer(int index) const;
  [[nodiscard]] StoredFeedForward feed_forward(int index) const;

  // These two are for the loader of an MTP head.
  /// Returns the module that has all of its tensors.
  [[nodiscard]] const std::string& mtp_module() const { return mtp_place().input; }
  /// Returns its `ModelSpec::mtp_input_tensors`. Refuses a tensor for which it has no place.
  [[nodiscard]] LayerTensors mtp_input() const;

 private:
  friend class LayerTensors;

  /// The modules of an MTP head.
  struct MtpPlace {
    MtpNames names;
    std::string input, layer, output;
  };

  Loader(const Loader& model, ModelSpec spec, MtpPlace place);

  [[nodiscard]] bool has(std::string_view prefix) const;
  [[nodiscard]] std::string first_present(std::span<const char* const> names) const;
  [[nodiscard]] std::string layer_name(int index) const;
  /// Returns the module that has the tensors of `ModelSpec::tensors`.
  [[nodiscard]] std::string owner_name(int index) const;
  [[nodiscard]] std::string feed_forward_name(int index) const;
  [[nodiscard]] Names known_modules(int index) const;
  void check_all_known() const;
  /// Refuses a tensor under `root` that is in none of the `known` modules of `owner`.
  void check_known(const std::string& root, const Names& known, std::string_view owner) const;
  [[nodiscard]] const MtpPlace& mtp_place() const;
  /// Returns what has to be added to the stored weights of the norm `name`.
  [[nodiscard]] float norm_offset(std::string_view name) const;

  // Each kind of feed-forward has an overload.
  [[nodiscard]] StoredFeedForward read(int layer, const MlpSpec& spec) const;
  [[nodiscard]] StoredFeedForward read(int layer, const MoeSpec& spec) const;
  [[nodiscard]] StoredFeedForward read(int layer, const ParallelSpec& spec) const;

  [[nodiscard]] StoredProjection matrix(const std::string& name, int rows, int columns) const;
  [[nodiscard]] StoredProjection converted(TensorRole role, std::string_view name,
                                           StoredProjection projection) const;
  [[nodiscard]] StoredGlu converted(TensorRole role, std::string_view name, StoredGlu glu) const;
  [[nodiscard]] TensorRole role_of(std::string_view tensor) const;

  const Checkpoint& checkpoint_;
  std::string body_;                 ///< what holds the embedding, the layers and the final norm
  std::string embedding_, lm_head_;  ///< the same name where they are tied
  std::optional<MtpPlace> mtp_;      ///< unless this loads the model itself
  ModelSpec spec_;
  bool has_shifted_norms_ = false;
  std::optional<Quantizer> quantizer_;
};

/// One layer's tensors, by their names in `ModelSpec::tensors`. Whatever that does not list for the
/// layer is left out, so a part can ask for all that it might have.
class LayerTensors {
 public:
  LayerTensors(const Loader& loader, std::string layer, std::vector<TensorSpec> specs)
      : loader_(loader), layer_(std::move(layer)), specs_(std::move(specs)) {}

  [[nodiscard]] std::span<const TensorSpec> specs() const { return specs_; }
  [[nodiscard]] const ModelSpec& model() const { return loader_.spec_; }
  /// Returns the same, by their names from inside `module`.
  [[nodiscard]] LayerTensors under(std::string_view module) const;

  /// Returns a norm's whole factors, values, or a convolution's as [tap][channel].
  [[nodiscard]] std::vector<float> array(std::string_view name) const;
  /// Returns a matrix as it is stored.
  [[nodiscard]] StoredProjection matrix(std::string_view name) const;
  /// Stacks neighbours where it can, and quantizes the results as it would the matrix `name`.
  [[nodiscard]] SlotContents fuse(std::string_view name, const SlotContents& matrices) const;
  /// Reads and fuses projections of one input.
  [[nodiscard]] SlotContents linear(std::initializer_list<std::string_view> names) const;
  [[nodiscard]] NgramTable ngram_table(const NgramSpec& spec) const;

 private:
  [[nodiscard]] const TensorSpec* find(std::string_view name) const;
  [[nodiscard]] std::string full_name(std::string_view name) const;

  const Loader& loader_;
  std::string layer_, module_;
  std::vector<TensorSpec> specs_;
};

}  // namespace switchglu::nn
