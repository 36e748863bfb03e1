#include "layer/packing.h"

#include <cstdint>

#include "core/arena.h"
#include "core/refuse.h"
#include "layer/backends.h"

namespace switchglu {

PackedBuffer pack(std::initializer_list<const StoredProjection*> projections,
                  const LoadOptions& options) {
  const Backend& backend = backend_for(options.device);
  const auto place = [&](Arena& arena, const StoredProjection& projection) {
    return arena.take<std::byte>(static_cast<std::int64_t>(backend.packed_bytes(projection.spec)));
  };

  Arena sizes;
  for (const StoredProjection* projection : projections) place(sizes, *projection);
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
  return packed;
}

}  // namespace switchglu
