#include "layer/packing.h"

#include <algorithm>
#include <exception>

#include "core/arena.h"
#include "core/refuse.h"
#include "cpu/parallel.h"
#include "formats/scale_range.h"
#include "layer/backends.h"

namespace switchglu {
namespace {

/// Packs a projection's matrices at `out`, and returns the range of their scales.
ScaleRange pack_experts(const Backend& backend, const StoredProjection& projection,
                        std::byte* out) {
  const MatrixSpec& spec = projection.spec;
  const std::int64_t batch = std::max<std::int64_t>(spec.experts / 8, 1);
  ScaleRange range;
  for (std::int64_t first = 0; first < spec.experts; first += batch) {
    const std::int64_t count = std::min(batch, spec.experts - first);
    std::vector<HostMatrix> matrices(count);
    std::vector<ScaleRange> ranges(count);
    std::vector<std::exception_ptr> refusals(count);
    // A lone matrix leaves the threads to its importer.
    cpu::parallel_for(count > 1, count, [&](std::int64_t i) {
      try {
        matrices[i] = projection.read(first + i);
        ranges[i] = ScaleRange::of(spec, matrices[i]);
      } catch (...) {
        refusals[i] = std::current_exception();
      }
    });
    for (std::int64_t i = 0; i < count; ++i) {
      if (refusals[i]) std::rethrow_exception(refusals[i]);
      range.include(ranges[i]);
    }
    backend.pack(spec, first, matrices, out);
  }
  return range;
}

}  // namespace

PackedBuffer pack(std::span<const StoredProjection> projections, const LoadOptions& options,
                  std::span<const float> floats, std::span<const std::int32_t> integers) {
  const Backend& backend = backend_for(options.device);
  PackedBuffer packed;
  // The first pass has no memory, and only finds the size.
  const auto lay_out = [&](void* memory) {
    Arena arena(memory);
    const auto place = [&]<class T>(std::span<const T> values) -> const T* {
      T* data = arena.take<T>(std::ssize(values));
      if (memory == nullptr || values.empty()) return nullptr;
      backend.upload(data, values.data(), values.size_bytes());
      return data;
    };
    for (const StoredProjection& projection : projections) {
      MatrixSpec spec = projection.spec;
      auto* data = arena.take<std::byte>(static_cast<std::int64_t>(backend.packed_bytes(spec)));
      const std::int32_t* column_order = place(std::span(projection.column_order));
      if (memory == nullptr) continue;
      const ScaleRange range = pack_experts(backend, projection, data);
      spec.exceeds_float16 = range.exceeds(DType::kFloat16, spec.format);
      spec.exceeds_bfloat16 = range.exceeds(DType::kBFloat16, spec.format);
      packed.matrices.push_back({spec, data, column_order});
    }
    packed.floats = place(floats);
    packed.integers = place(integers);
    return arena.used();
  };

  packed.bytes = lay_out(nullptr);
  packed.memory =
      options.allocate ? options.allocate(packed.bytes) : backend.allocate(packed.bytes);
  if (!packed.memory || !is_aligned(packed.memory.get(), kAlignment)) {
    refuse("the allocator returned {}: expected memory aligned to {} bytes",
           fmt::ptr(packed.memory.get()), kAlignment);
  }
  lay_out(packed.memory.get());
  return packed;
}

StoredProjection unpack(const PackedMatrix& matrix, Device device) {
  const Backend& backend = backend_for(device);
  const MatrixSpec& spec = matrix.spec;
  return {
      spec, [&backend, matrix](std::int64_t expert) { return backend.unpack(matrix, expert); },
      download(backend, matrix.column_order, spec.is_permuted() ? spec.experts * spec.columns : 0)};
}

PackedBuffer PackedBuffer::relocated(const void* copy) const {
  constexpr std::size_t kLeastAlignment = 16;  // of a GPU's copies; more is only quicker
  if (copy == nullptr || !is_aligned(copy, kLeastAlignment)) {
    refuse("the weights are at {}: expected memory aligned to {} bytes", copy, kLeastAlignment);
  }
  const auto move = [&]<class T>(const T*& part) {
    if (part == nullptr) return;
    const std::ptrdiff_t offset = reinterpret_cast<const std::byte*>(part) - matrices.front().data;
    part = reinterpret_cast<const T*>(static_cast<const std::byte*>(copy) + offset);
  };
  PackedBuffer moved{nullptr, bytes, matrices, floats, integers};
  for (PackedMatrix& matrix : moved.matrices) {
    move(matrix.data);
    move(matrix.column_order);
  }
  move(moved.floats);
  move(moved.integers);
  return moved;
}

}  // namespace switchglu
