#include "layer/packing.h"

#include <cstdint>

#include "core/arena.h"
#include "core/refuse.h"
#include "layer/backends.h"

namespace switchglu {

PackedBuffer pack(const std::vector<const StoredProjection*>& projections,
                  const LoadOptions& options, std::span<const float> floats) {
  const Backend& backend = backend_for(options.device);
  const auto place = [&](Arena& arena, const StoredProjection& projection) {
    return arena.take<std::byte>(static_cast<std::int64_t>(backend.packed_bytes(projection.spec)));
  };

  Arena sizes;
  for (const StoredProjection* projection : projections) place(sizes, *projection);
  sizes.take<float>(std::ssize(floats));
  PackedBuffer packed;
  packed.bytes = sizes.used();
  packed.memory =
      options.allocate ? options.allocate(packed.bytes) : backend.allocate(packed.bytes);
  if (!packed.memory || !is_aligned(packed.memory.get(), kAlignment)) {
    refuse("the allocator returned {}: expected memory aligned to {} bytes",
           fmt::ptr(packed.memory.get()), kAlignment);
  }

  Arena arena(packed.memory.get());
  for (const StoredProjection* projection : projections) {
    std::byte* data = place(arena, *projection);
    backend.pack(*projection, data);
    packed.matrices.push_back({projection->spec, data});
  }
  if (!floats.empty()) {
    auto* data = arena.take<float>(std::ssize(floats));
    backend.upload(data, floats.data(), floats.size_bytes());
    packed.floats = data;
  }
  return packed;
}

PackedBuffer PackedBuffer::relocated(const void* copy) const {
  constexpr std::size_t kLeastAlignment = 16;  // of a GPU's copies; more is only quicker
  if (copy == nullptr || !is_aligned(copy, kLeastAlignment)) {
    refuse("the weights are at {}: expected memory aligned to {} bytes", copy, kLeastAlignment);
  }
  const auto move = [&](const void* part) {
    return static_cast<const std::byte*>(copy) +
           (static_cast<const std::byte*>(part) - matrices.front().data);
  };
  PackedBuffer moved{.memory = nullptr, .bytes = bytes, .matrices = matrices};
  for (PackedMatrix& matrix : moved.matrices) matrix.data = move(matrix.data);
  if (floats != nullptr) moved.floats = reinterpret_cast<const float*>(move(floats));
  return moved;
}

}  // namespace switchglu
