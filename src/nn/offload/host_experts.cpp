#include "nn/offload/host_experts.h"

#include <algorithm>
#include <iterator>

#include "nn/memory.h"

namespace switchglu::nn {

namespace {

PackedBuffer pack_into(MappedMemory& memory, const StoredGlu& stored, Device device) {
  const auto allocate = [&](std::size_t bytes) {
    MemoryBudget(Device::cpu()).check("a layer's experts", bytes);
    memory = backend_for(device).allocate_mapped(bytes);
    return memory.host;
  };
  return pack(Experts::contents_of(stored), {.allocate = allocate}, {},
              Experts::slot_maps_of(stored));
}

std::shared_ptr<std::int32_t> upload_slot_maps(const StoredGlu& stored, Device device) {
  const std::vector<std::int32_t> maps = Experts::slot_maps_of(stored);
  return maps.empty() ? nullptr : upload<std::int32_t>(device, maps);
}

}  // namespace

HostExperts::HostExperts(const StoredGlu& stored, Device device)
    : buffer_(pack_into(memory_, stored, device)),
      on_host_(buffer_.matrices, buffer_.integers, stored.activation, Device::cpu()),
      slot_maps_(upload_slot_maps(stored, device)),
      device_matrices_(lay_out_for(device)),
      on_device_(device_matrices_, slot_maps_.get(), stored.activation, device),
      cached_bank_(std::span(device_matrices_).first(GluMatrices::count(stored.activation)),
                   nullptr, stored.activation, device) {
  for (const PackedMatrix& matrix : device_matrices_)
    backend_for(device).prepare_to_fetch(matrix.spec.format);
}

/// Only the distances between these pointers count, so they start at the host's memory.
std::vector<PackedMatrix> HostExperts::lay_out_for(Device device) const {
  std::vector<MatrixSpec> specs(buffer_.matrices.size());
  std::ranges::transform(buffer_.matrices, specs.begin(), &PackedMatrix::spec);
  const std::size_t each = GluMatrices::count(on_host_.activation());
  std::vector<PackedMatrix> matrices;
  const std::byte* slots = memory_.on_device;
  for (std::size_t first = 0; first < specs.size(); first += each) {
    std::ranges::copy(lay_out_slots(std::span(specs).subspan(first, each), slots, device),
                      std::back_inserter(matrices));
    slots += specs[first].experts * matrices.back().slot_bytes;
  }
  return matrices;
}

std::size_t HostExperts::device_bytes() const {
  const PackedMatrix last = on_device_.bank(on_device_.bank_count() - 1).gate;
  return last.data - memory_.on_device + last.spec.experts * last.slot_bytes;
}

CallPlan HostExperts::host_plan(const ExpertCall& call, const OpContext& context) const {
  return on_host_.plan({call.routing.tokens, call.routing.top_k, call.dtype}, context);
}

std::size_t HostExperts::host_workspace_bytes(const ExpertCall& call,
                                              const OpContext& context) const {
  return host_plan(call, context).workspace_bytes;
}

void HostExperts::run_on_host(const ExpertCall& call, const OpContext& context) const {
  on_host_.forward(call, call.routing.tokens, host_plan(call, context), context);
}

}  // namespace switchglu::nn
