#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "nn/experts.h"
#include "ops/handoff.h"

namespace switchglu::nn {

/// A layer's experts in pinned host memory, in the CPU's layout. That is their only copy: the CPU
/// computes from it, and a device fetches from it into an `ExpertCache`. It is immutable.
class HostExperts final : public HostTask {
 public:
  HostExperts(const StoredGlu& stored, Device device);

  [[nodiscard]] const Experts& on_host() const { return on_host_; }
  /// Returns a bank of those at the addresses that the device reads.
  [[nodiscard]] ExpertBank mapped_bank(int index) const {
    return on_host_.bank(index, memory_.on_device);
  }

  // These two have the device's layout, and no memory of their own, so they run only on a copy.
  [[nodiscard]] const Experts& on_device() const { return on_device_; }
  /// Returns the largest bank as a layer. Only its experts are cached.
  [[nodiscard]] const Experts& cached_bank() const { return cached_bank_; }

  [[nodiscard]] const PackedBuffer& buffer() const { return buffer_; }
  [[nodiscard]] std::size_t host_bytes() const { return buffer_.bytes; }
  /// Returns the size of a copy for `on_device`.
  [[nodiscard]] std::size_t device_bytes() const;

  [[nodiscard]] std::size_t host_workspace_bytes(const ExpertCall& call,
                                                 const OpContext& context) const override;
  void run_on_host(const ExpertCall& call, const OpContext& context) const override;

 private:
  [[nodiscard]] std::vector<PackedMatrix> lay_out_for(Device device) const;
  [[nodiscard]] CallPlan host_plan(const ExpertCall& call, const OpContext& context) const;

  MappedMemory memory_;
  PackedBuffer buffer_;
  Experts on_host_;
  std::shared_ptr<std::int32_t> slot_maps_;  ///< on the device, if there are several banks
  std::vector<PackedMatrix> device_matrices_;
  Experts on_device_, cached_bank_;
};

}  // namespace switchglu::nn
