#pragma once

#include <span>
#include <vector>

#include "nn/decoder/forward.h"
#include "nn/packing.h"

namespace switchglu::nn {

/// Projections of one input, stacked into one GEMM wherever their formats agree. Their outputs are
/// numbered as if they lay side by side.
class Linear {
 public:
  explicit Linear(std::span<const PackedMatrix> matrices) : matrices_(matrices) {}

  [[nodiscard]] const PackedMatrix& first() const { return matrices_.front(); }
  [[nodiscard]] int outputs() const;
  [[nodiscard]] std::size_t workspace_bytes(const Forward& pass) const;

  /// `next` are the weights that will be read next, as a prefetch hint. Only a lone matrix can end
  /// in a norm.
  void forward(const Forward& pass, const void* x, void* y, const PackedMatrix* next,
               const DeferredNorms& norms = {}) const;
  /// Returns the GEMM that `forward` runs for one of the matrices.
  [[nodiscard]] Gemm gemm(const Forward& pass, int index, const void* x, void* y,
                          const DeferredNorms& norms) const;
  [[nodiscard]] int gemm_count() const { return static_cast<int>(matrices_.size()); }
  /// Returns the outputs from number `first` on in what `forward` wrote, to their GEMM's last.
  [[nodiscard]] Strided columns(const Forward& pass, const void* y, int first) const;

 private:
  std::span<const PackedMatrix> matrices_;
};

/// One part's projections and small arrays, in one buffer on the device.
class PartWeights {
 public:
  PartWeights(const std::vector<SlotContents>& linears,
              const std::vector<std::vector<float>>& arrays, Device device);

  [[nodiscard]] Linear linear(int index) const;
  /// Returns null for an array that is empty.
  [[nodiscard]] const float* array(int index) const { return arrays_[index]; }

  [[nodiscard]] std::size_t bytes() const { return buffer_.bytes; }
  /// Returns the bytes of the projections.
  [[nodiscard]] std::size_t token_bytes() const;
  /// Returns what any of the projections needs.
  [[nodiscard]] std::size_t workspace_bytes(const Forward& pass) const {
    return Linear(buffer_.matrices).workspace_bytes(pass);
  }

 private:
  PackedBuffer buffer_;
  std::vector<std::size_t> starts_{0};  ///< of each projection's matrices, and their end
  std::vector<const float*> arrays_;
};

}  // namespace switchglu::nn
