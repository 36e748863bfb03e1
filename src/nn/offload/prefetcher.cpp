#include "nn/offload/prefetcher.h"

#include <algorithm>

namespace switchglu::nn {

std::size_t Prefetcher::bytes_for(std::span<const HostExperts* const> layers) {
  std::int64_t part_bytes = 0;
  for (const HostExperts* layer : layers) {
    const PackedMatrix gate = layer->on_host().bank(0).gate;
    part_bytes = std::max(part_bytes, ceil_div(gate.spec.experts, kParts) * gate.slot_bytes);
  }
  return kParts * part_bytes;
}

Prefetcher::Prefetcher(std::span<const HostExperts* const> layers, Device device)
    : backend_(backend_for(device)),
      memory_(backend_.allocate(bytes_for(layers))),
      stream_(backend_.make_stream()) {
  const std::size_t part_bytes = bytes_for(layers) / kParts;
  for (auto* memory = static_cast<std::byte*>(memory_.get()); Part& part : parts_) {
    part = {memory, backend_.make_event(), backend_.make_event()};
    memory += part_bytes;
  }
}

int Prefetcher::first_in(int part, const ExpertBank& bank) {
  return static_cast<int>(bank.gate.spec.experts * part / kParts);
}

/// Neighbours that are not cached make one copy.
void Prefetcher::fill(int part, const Source& source) {
  const ExpertBank bank = source.experts->on_host().bank(0);
  const std::int64_t bytes = bank.gate.slot_bytes;
  const int first = first_in(part, bank);
  const int end = first_in(part + 1, bank);
  parts_[part].emptied->hold(stream_->handle());
  for (int run = first, expert = first; expert <= end; ++expert) {
    if (expert < end && source.slot_of_expert[expert] == kNoId) continue;
    if (expert > run) {
      stream_->copy(parts_[part].memory + (run - first) * bytes, bank.gate.data + run * bytes,
                    (expert - run) * bytes);
    }
    run = expert + 1;
  }
  parts_[part].filled->record(stream_->handle());
}

void Prefetcher::start(const Source& first) {
  for (int part = 0; part < kParts; ++part) fill(part, first);
}

void Prefetcher::fetch(FetchExperts op, const Source& next, const OpContext& context) {
  for (int part = 0; part < kParts; ++part) {
    op.host = op.host.at(parts_[part].memory);
    op.first = first_in(part, op.host);
    op.end = first_in(part + 1, op.host);
    parts_[part].filled->hold(context.stream);
    backend_.run(op, context);
    parts_[part].emptied->record(context.stream);
    if (next.experts != nullptr) fill(part, next);
  }
}

}  // namespace switchglu::nn
