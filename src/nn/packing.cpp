#include "nn/packing.h"

#include <algorithm>
#include <array>
#include <exception>
#include <tuple>

#include "core/arena.h"
#include "core/refuse.h"
#include "cpu/threads.h"
#include "ops/scale_range.h"

namespace switchglu::nn {

namespace {

constexpr std::array kNarrowTypes{DType::kFloat16, DType::kBFloat16, DType::kE4M3};

/// Packs a projection's matrices at `out`, and returns the range of their scales.
ScaleRange pack_experts(const StoredProjection& projection, std::byte* out, std::int64_t slot_bytes,
                        Device device) {
  const MatrixSpec& spec = projection.spec;
  const std::int64_t batch = std::max<std::int64_t>(spec.experts / 8, 1);
  Screening screening;
  bool stays_on_gpu = false;
  for (std::int64_t first = 0; first < spec.experts; first += batch) {
    const std::int64_t count = std::min(batch, spec.experts - first);
    std::vector<OwnedMatrix> matrices(count);
    std::vector<std::exception_ptr> refusals(count);
    // A lone matrix leaves the threads to its importer. One thread launches a GPU's conversions
    // sooner than several do.
    cpu::parallel_for(count > 1 && !stays_on_gpu, count, [&](std::int64_t i) {
      try {
        matrices[i] = projection.read(first + i, &screening);
        screening.measure(spec, matrices[i]);
        if (device == Device::cpu()) matrices[i] = to_host(spec, matrices[i]);
      } catch (...) {
        refusals[i] = std::current_exception();
      }
    });
    const bool is_suspect = screening.findings().is_suspect != 0;
    for (std::int64_t i = 0; i < count; ++i) {
      if (refusals[i]) std::rethrow_exception(refusals[i]);
      if (is_suspect) std::ignore = projection.read(first + i);  // It refuses with the cause.
    }
    stays_on_gpu = matrices.front().device != Device::cpu();
    backend_for(device).pack(spec, matrices, out + first * slot_bytes, slot_bytes);
  }
  return screening.findings().range;
}

std::int64_t order_bytes(const MatrixSpec& spec) {
  return spec.is_permuted() ? spec.columns * std::int64_t{sizeof(std::int32_t)} : 0;
}

/// Parts start on the GPU's cache lines, so that no read touches a line more than it must.
std::int64_t part_bytes(const MatrixSpec& spec, Device device) {
  const auto bytes = static_cast<std::int64_t>(backend_for(device).packed_bytes(spec));
  return round_up(bytes + order_bytes(spec), 128);
}

/// Lays out the slots of some experts, and packs them unless the arena is only counting.
void pack_slots(const SlotContents& contents, Device device, Arena& arena,
                std::vector<PackedMatrix>& packed) {
  std::vector<MatrixSpec> specs(contents.size());
  std::ranges::transform(contents, specs.begin(), &StoredProjection::spec);
  auto* data = arena.take<std::byte>(specs.front().experts * slot_bytes_of(specs, device));
  if (data == nullptr) return;

  for (auto projection = contents.begin();
       PackedMatrix matrix : lay_out_slots(specs, data, device)) {
    MatrixSpec& spec = matrix.spec;
    std::byte* own = data + (matrix.data - data);
    const ScaleRange range = pack_experts(*projection, own, matrix.slot_bytes, device);
    spec.exceeds_float16 = range.exceeds(DType::kFloat16, spec.format);
    spec.exceeds_bfloat16 = range.exceeds(DType::kBFloat16, spec.format);
    spec.exceeds_e4m3 = range.exceeds(DType::kE4M3, spec.format);
    const Backend& backend = backend_for(device);
    for (std::int64_t expert = 0; spec.is_permuted() && expert < spec.experts; ++expert) {
      backend.upload(own + expert * matrix.slot_bytes + backend.packed_bytes(spec),
                     projection->order_of(expert).data(), order_bytes(spec));
    }
    packed.push_back(matrix);
    ++projection;
  }
}

}  // namespace

std::int64_t slot_bytes_of(std::span<const MatrixSpec> specs, Device device) {
  std::int64_t bytes = 0;
  for (const MatrixSpec& spec : specs) bytes += part_bytes(spec, device);
  return bytes;
}

std::vector<PackedMatrix> lay_out_slots(std::span<const MatrixSpec> specs, const std::byte* slots,
                                        Device device) {
  std::vector<PackedMatrix> matrices;
  const std::int64_t slot_bytes = slot_bytes_of(specs, device);
  for (const MatrixSpec& spec : specs) {
    const std::byte* order =
        spec.is_permuted() ? slots + backend_for(device).packed_bytes(spec) : nullptr;
    matrices.push_back({spec, slots, slot_bytes, reinterpret_cast<const std::int32_t*>(order)});
    slots += part_bytes(spec, device);
  }
  return matrices;
}

PackedBuffer pack(std::span<const SlotContents> contents, const LoadOptions& options,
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
    for (const SlotContents& each : contents)
      pack_slots(each, options.device, arena, packed.matrices);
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
  backend.synchronize();
  return packed;
}

StoredProjection unpack(const PackedMatrix& matrix, Device device) {
  const MatrixSpec& spec = matrix.spec;
  StoredProjection projection{
      spec, [device, matrix](std::int64_t expert, Screening* /*screening*/) {
        return backend_for(device).unpack(matrix.spec, matrix.data + expert * matrix.slot_bytes);
      }};
  for (std::int64_t expert = 0; spec.is_permuted() && expert < spec.experts; ++expert) {
    const auto order = download<std::int32_t>(
        device, matrix.column_order + expert * matrix.slot_bytes / 4, spec.columns);
    projection.column_order.insert(projection.column_order.end(), order.begin(), order.end());
  }
  return projection;
}

PackedBuffer PackedBuffer::relocated(const void* copy) const {
  constexpr std::size_t kMinAlignment = 16;  // of a GPU's copies; more is only quicker
  if (copy == nullptr || !is_aligned(copy, kMinAlignment)) {
    refuse("the weights are at {}: expected memory aligned to {} bytes", copy, kMinAlignment);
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

void PackedBuffer::append_ranges_to(Descriptor& descriptor) const {
  for (const PackedMatrix& matrix : matrices) {
    for (const DType dtype : kNarrowTypes) descriptor.push_back(matrix.spec.exceeds(dtype) ? 1 : 0);
  }
}

void PackedBuffer::overwrite_with(const PackedBuffer& other, Device device,
                                  bool quantizes_activations) const {
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    const MatrixSpec& spec = other.matrices[i].spec;
    for (const DType dtype : kNarrowTypes) {
      if (dtype == DType::kE4M3 && !quantizes_activations) continue;
      if (!spec.exceeds(dtype) || matrices[i].spec.exceeds(dtype)) continue;
      refuse(
          "the new {} x {} matrices have scales past {}'s range, unlike the old ones, and so need "
          "other kernels: load them anew, and capture any CUDA graph again",
          spec.rows, spec.columns, to_string(dtype));
    }
  }
  // NOLINTNEXTLINE(*-const-cast): only the kernels' view of the memory is read-only
  auto* start = const_cast<std::byte*>(matrices.front().data);
  backend_for(device).synchronize();
  backend_for(device).upload(start, other.matrices.front().data, bytes);
}

}  // namespace switchglu::nn
