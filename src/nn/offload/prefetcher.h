#pragma once

// Copies the next layer's experts to the device while this layer runs, with a copy engine on a
// stream of its own. The staging memory holds one layer as the host has it, in a few *parts*. A
// part is filled again as soon as it has been repacked, so the link is busy during the repacking
// too:
//
//     link      | layer 1: part 0 | part 1 | part 2 | part 3 | layer 2: part 0 | part 1 | ...
//     kernels     layer 0, attention |0|       |1|      |2|      |3| layer 1, attention |0|

#include <array>
#include <cstddef>
#include <memory>
#include <span>

#include "nn/offload/host_experts.h"
#include "ops/expert_cache.h"

namespace switchglu::nn {

class Prefetcher {
 public:
  /// A layer, and the slots of the experts that need no copy.
  struct Source {
    const HostExperts* experts = nullptr;  ///< null for none
    std::span<const std::int32_t> slot_of_expert = {};
  };

  /// Returns the staging memory that these layers need.
  static std::size_t bytes_for(std::span<const HostExperts* const> layers);

  Prefetcher(std::span<const HostExperts* const> layers, Device device);

  /// Starts on a step's first layer.
  void start(const Source& first);
  /// Runs `op` on the staged layer in the place of the host's memory, and starts on the next.
  void fetch(FetchExperts op, const Source& next, const OpContext& context);

 private:
  static constexpr int kParts = 4;

  struct Part {
    std::byte* memory = nullptr;
    std::unique_ptr<Event> filled, emptied;
  };

  /// Returns the first of a bank's experts in a part.
  static int first_in(int part, const ExpertBank& bank);
  void fill(int part, const Source& source);

  const Backend& backend_;
  std::shared_ptr<void> memory_;
  std::array<Part, kParts> parts_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace switchglu::nn
