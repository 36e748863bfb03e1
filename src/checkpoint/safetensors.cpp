#include "checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "core/floats.h"
#include "core/refuse.h"

namespace switchglu {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are read in place");

constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);

std::optional<DType> parse_dtype(std::string_view name) {
  constexpr auto kNames = std::to_array<std::pair<std::string_view, DType>>({
      {"F32", DType::kFloat32},
      {"F16", DType::kFloat16},
      {"BF16", DType::kBFloat16},
      {"F8_E4M3", DType::kE4M3},
      {"F8_E8M0", DType::kE8M0},
      {"I8", DType::kInt8},
      {"U8", DType::kUInt8},
      {"I32", DType::kInt32},
      {"U32", DType::kUInt32},
      {"I64", DType::kInt64},
      {"U64", DType::kUInt64},
  });
  for (const auto& [spelling, dtype] : kNames) {
    if (name == spelling) return dtype;
  }
  return std::nullopt;
}

std::string_view header_of(std::string_view bytes, const std::string& file) {
  if (bytes.starts_with("version https://git-lfs")) {
    refuse("{} is a Git LFS pointer, not the weights: run `git lfs pull`", file);
  }
  if (bytes.size() <= kLengthBytes) refuse("{} is cut short: it has {} bytes", file, bytes.size());
  const auto length = load_unaligned<std::uint64_t>(bytes.data());
  if (length > Json::kMaxBytes) {
    refuse("{} is not a safetensors file: its header would have {} bytes, and the most is {}", file,
           length, Json::kMaxBytes);
  }
  if (length > bytes.size() - kLengthBytes) {
    refuse("{} is cut short: it has {} bytes, and its header ends at {}", file, bytes.size(),
           kLengthBytes + length);
  }
  return bytes.substr(kLengthBytes, length);
}

Shape to_shape(const std::vector<std::int64_t>& extents, const Json& source) {
  Shape shape;
  try {
    for (const std::int64_t extent : extents) shape.push_back(extent);
  } catch (const InvalidInput&) {
    source.reject("extents of 0 or more, with a product below 2^56");
  }
  return shape;
}

/// The format has no gaps or overlaps, so one means that bytes were added, lost or moved.
void check_covered(std::vector<std::pair<std::int64_t, std::int64_t>> spans, std::int64_t bytes,
                   const std::string& file) {
  std::ranges::sort(spans);
  spans.emplace_back(bytes, bytes);
  for (std::int64_t covered = 0; const auto& [begin, end] : spans) {
    if (begin != covered) {
      refuse("{} is damaged: {} tensor holds byte {} of its data", file,
             begin > covered ? "no" : "more than one", std::min(begin, covered));
    }
    covered = end;
  }
}

}  // namespace

Safetensors::Safetensors(const std::filesystem::path& path) : file(path) {
  const std::string_view header = header_of(file.bytes(), path.string());
  const std::string_view data = file.bytes().substr(kLengthBytes + header.size());

  std::vector<std::pair<std::int64_t, std::int64_t>> spans;
  for (const auto& [name, entry] : Json::parse(header, path.string()).members()) {
    if (name == "__metadata__") {
      metadata = entry;
      continue;
    }
    const Json offsets = entry["data_offsets"];
    const std::vector<std::int64_t> span = offsets.integers();
    if (span.size() != 2 || span[0] < 0 || span[0] > span[1]) offsets.reject("[begin, end]");
    if (std::cmp_greater(span[1], data.size())) {
      refuse("{} is cut short: it has {} bytes of data, and {} ends at {}", path.string(),
             data.size(), name, span[1]);
    }
    spans.emplace_back(span[0], span[1]);

    const std::string dtype_name = entry["dtype"].string();
    const std::optional<DType> dtype = parse_dtype(dtype_name);
    const std::vector<std::int64_t> extents = entry["shape"].integers();
    if (!dtype || extents.size() > Shape::kMaxRank) {
      foreign.emplace(name, ForeignTensor{dtype_name, static_cast<int>(extents.size())});
      continue;
    }
    const TensorView tensor{data.data() + span[0], *dtype, to_shape(extents, entry["shape"])};
    if (std::cmp_not_equal(span[1] - span[0], tensor.bytes())) {
      offsets.reject(fmt::format("{} bytes for {} of shape {}", tensor.bytes(), to_string(*dtype),
                                 to_string(tensor.shape)));
    }
    tensors.emplace(name, tensor);
  }
  check_covered(std::move(spans), std::ssize(data), path.string());
}

}  // namespace switchglu
