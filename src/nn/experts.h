#pragma once

#include <span>
#include <string>
#include <vector>

#include "nn/chunks.h"
#include "nn/packing.h"
#include "switchglu/switch_glu.h"

namespace switchglu::nn {

/// Experts over packed weights that somebody else owns: all of a `SwitchGLU`, or part of a module.
///
/// Most layers are one bank. Otherwise each bank runs as a layer of its own, on ids that its
/// `slot_of_expert` maps, and the results are added in float32.
class Experts {
 public:
  /// Returns what the constructor needs packed.
  static std::vector<SlotContents> contents_of(const StoredGlu& layer);
  /// Returns each bank's `slot_of_expert` in turn, or nothing for one bank.
  static std::vector<std::int32_t> slot_maps_of(const StoredGlu& layer);

  Experts(std::span<const PackedMatrix> matrices, const std::int32_t* slot_maps,
          const Activation& activation, Device device);

  /// With several banks, the path and the kernel are the largest bank's.
  [[nodiscard]] CallPlan plan(const CallShape& shape, const OpContext& context) const;
  [[nodiscard]] Plan explain(const CallPlan& plan, std::int64_t tokens,
                             const Options& options) const;
  /// Runs `tokens` tokens, which is at most what was planned. It sets the call's own counts of
  /// tokens and experts. It reads any `copy` of the packed memory in the place of its own.
  void forward(ExpertCall call, std::int64_t tokens, const CallPlan& plan, const OpContext& context,
               const std::byte* copy = nullptr) const;
  /// Returns a bank, as it lies in any such copy.
  [[nodiscard]] ExpertBank bank(int index, const std::byte* copy = nullptr) const;
  [[nodiscard]] int bank_count() const { return static_cast<int>(banks_.size()); }

  /// The packed memory must outlive the result.
  [[nodiscard]] StoredGlu unpack() const;

  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] std::int64_t hidden_size() const { return banks_.front().gate.spec.columns; }
  [[nodiscard]] std::int64_t intermediate_size() const { return banks_.front().gate.spec.rows; }
  [[nodiscard]] Activation activation() const { return banks_.front().activation; }
  /// Returns the size of the average expert.
  [[nodiscard]] std::int64_t expert_bytes() const;
  [[nodiscard]] std::size_t matrix_count() const {
    return GluMatrices::count(activation()) * banks_.size();
  }
  [[nodiscard]] Device device() const { return device_; }
  void append_to(Descriptor& descriptor) const;
  [[nodiscard]] std::string describe() const;

 private:
  void run_banks(const ExpertCall& call, const OpContext& context, const std::byte* copy) const;

  std::vector<ExpertBank> banks_;  ///< the largest first
  std::int64_t count_ = 0;
  Device device_;
};

/// Leaves out the range of the scales, which `PackedBuffer` appends and compares.
void append_to(Descriptor& descriptor, const MatrixSpec& spec);
/// Returns such as "128 x 768 x 2048 in mxfp4 with a bias".
std::string describe(const MatrixSpec& spec);

}  // namespace switchglu::nn
