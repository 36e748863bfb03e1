// A stable sort of any number of ids, by CUB. The layers' own sort is quicker, but its order within
// an expert varies from run to run.

#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "backend/rows.h"
#include "core/arena.h"
#include "cuda/each.cuh"
#include "cuda/operators.h"

namespace switchglu::cuda {
namespace {

struct Workspace {
  explicit Workspace(const Ordering& ordering)
      : arena(ordering.workspace),
        keys(arena.take<std::uint16_t>(ordering.count)),
        sorted_keys(arena.take<std::uint16_t>(ordering.count)) {
    sort(ordering);  // without storage it only finds the size
    storage = arena.take<std::byte>(static_cast<std::int64_t>(storage_bytes));
  }

  /// From the numbers in `places` to `order`.
  void sort(const Ordering& ordering) {
    check(cub::DeviceRadixSort::SortPairs(storage, storage_bytes, keys, sorted_keys,
                                          ordering.places, ordering.order, ordering.count, 0,
                                          std::bit_width(unsigned{Ordering::kKeys - 1}),
                                          static_cast<cudaStream_t>(ordering.stream)),
          "sorting");
  }

  Arena arena;
  std::uint16_t* keys;
  std::uint16_t* sorted_keys;
  void* storage = nullptr;
  std::size_t storage_bytes = 0;
};

struct Number {
  Ordering ordering;
  std::uint16_t* keys;

  __device__ void operator()(int index) const {
    keys[index] = ordering.key(index);
    ordering.places[index] = index;
  }
};

struct Invert {
  Ordering ordering;

  __device__ void operator()(int place) const { ordering.places[ordering.order[place]] = place; }
};

}  // namespace

std::size_t workspace_bytes(const Ordering& ordering) { return Workspace(ordering).arena.used(); }

void launch(const Ordering& ordering, const Gpu& gpu) {
  const Launcher launcher{gpu, ordering.stream};
  Workspace workspace(ordering);
  launch_each(launcher, ordering.count, Number{ordering, workspace.keys});
  workspace.sort(ordering);
  launch_each(launcher, ordering.count, Invert{ordering});
}

}  // namespace switchglu::cuda
