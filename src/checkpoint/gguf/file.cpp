#include "checkpoint/gguf/file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <fstream>
#include <ranges>
#include <utility>

#include "checkpoint/gguf/model.h"
#include "checkpoint/importers/ggml.h"
#include "checkpoint/series.h"
#include "core/floats.h"
#include "core/refuse.h"

namespace switchglu::gguf {
namespace {

using nlohmann::json;

constexpr std::string_view kMagic = "GGUF";
constexpr int kMaxRank = 4;

/// The types that are not in `ggml::kTypes`, which have a `DType` or else only a name.
struct OtherType {
  std::uint32_t id;
  std::string_view name;
  std::optional<DType> dtype = {};
};
constexpr auto kOtherTypes = std::to_array<OtherType>({{0, "F32", DType::kFloat32},
                                                       {1, "F16", DType::kFloat16},
                                                       {30, "BF16", DType::kBFloat16},
                                                       {9, "Q8_1"},
                                                       {15, "Q8_K"},
                                                       {19, "IQ1_S"},
                                                       {24, "I8"},
                                                       {25, "I16"},
                                                       {26, "I32"},
                                                       {27, "I64"},
                                                       {28, "F64"},
                                                       {29, "IQ1_M"},
                                                       {34, "TQ1_0"},
                                                       {35, "TQ2_0"},
                                                       {40, "NVFP4"},
                                                       {41, "Q1_0"},
                                                       {42, "Q2_0"},
                                                       {43, "F8_E4M3"}});

/// A cursor in one file's header.
class Header {
 public:
  Header(std::string_view bytes, std::string file) : bytes_(bytes), file_(std::move(file)) {
    if (bytes.starts_with("version https://git-lfs"))
      refuse("{} is a Git LFS pointer, not the weights: run `git lfs pull`", file_);
    if (take(kMagic.size()) != kMagic)
      refuse("{} is not a GGUF file: it does not start with {}", file_, kMagic);
    const auto version = number<std::uint32_t>();
    if (version != 0 && version % 0x10000 == 0)
      refuse("{} is big-endian, which is not read", file_);
    if (version != 2 && version != 3)
      refuse("{} has version {} of GGUF: expected 2 or 3", file_, version);
    tensor_count_ = count("tensors", kMaxTensors);
    for (std::uint64_t left = count("keys", kMaxKeys); left > 0; --left) {
      const std::string key(string());
      if (!metadata.emplace(key, value(number<std::uint32_t>())).second)
        refuse("{} has the key {:.80} twice", file_, key);
    }
  }

  /// Adds the file's tensors.
  void read_tensors(decltype(Files::tensors)& tensors) {
    std::vector<std::pair<decltype(tensors.begin()), std::uint64_t>> offsets;
    for (std::uint64_t left = tensor_count_; left > 0; --left) {
      const std::string name(string());
      const auto [entry, is_new] = tensors.emplace(name, tensor(name));
      if (!is_new) refuse("{} repeats the tensor {:.80}", file_, name);
      offsets.emplace_back(entry, number<std::uint64_t>());
    }
    const std::string_view data =
        bytes_.substr(std::min(round_up(at_, alignment()), bytes_.size()));
    std::ranges::sort(offsets, {}, [](const auto& each) { return each.second; });
    for (std::uint64_t end = 0; auto& [entry, offset] : offsets) {
      std::optional<TensorView>& view = entry->second.view;
      const std::size_t size = view ? view->bytes() : 0;
      if (offset > data.size() || size > data.size() - offset) {
        refuse("{} is cut short: it has {} bytes of data, and {:.80} has {} from byte {} on", file_,
               data.size(), entry->first, size, offset);
      }
      if (offset < end)
        refuse("{} is damaged: {:.80} overlaps another tensor", file_, entry->first);
      if (view) view->data = data.data() + offset;
      end = offset + size;
    }
  }

  json metadata = json::object();

 private:
  std::string_view take(std::uint64_t size) {
    if (size > kMaxHeaderBytes - at_)
      refuse("{} is damaged, or has a header of more than {} bytes", file_, kMaxHeaderBytes);
    if (size > bytes_.size() - at_)
      refuse("{} is cut short: its header does not end within its {} bytes", file_, bytes_.size());
    return bytes_.substr(std::exchange(at_, at_ + size), size);
  }
  template <class T>
  T number() {
    return load_unaligned<T>(take(sizeof(T)).data());
  }
  std::string_view string() { return take(number<std::uint64_t>()); }
  std::uint64_t count(std::string_view what, std::uint64_t limit) {
    const auto count = number<std::uint64_t>();
    if (count > limit) refuse("{} has {} {}: expected at most {}", file_, count, what, limit);
    return count;
  }

  json scalar(std::uint32_t type) {
    switch (type) {
      case 0: return number<std::uint8_t>();
      case 1: return number<std::int8_t>();
      case 2: return number<std::uint16_t>();
      case 3: return number<std::int16_t>();
      case 4: return number<std::uint32_t>();
      case 5: return number<std::int32_t>();
      case 6: return number<float>();
      case 7: return number<std::uint8_t>() != 0;
      case 8: return string();
      case 10: return number<std::uint64_t>();
      case 11: return number<std::int64_t>();
      case 12: return number<double>();
      default: refuse("{} has a value of type {}: expected a number or a string", file_, type);
    }
  }

  json value(std::uint32_t type) {
    constexpr std::uint32_t kArray = 9;
    if (type != kArray) return scalar(type);
    const auto element_type = number<std::uint32_t>();
    const std::uint64_t size = count("further elements in an array", kMaxElements - elements_);
    elements_ += size;
    json array = json::array();
    while (array.size() < size) array.push_back(scalar(element_type));
    return array;
  }

  [[nodiscard]] std::size_t alignment() const {
    const json stated = metadata.value("general.alignment", json(32U));
    if (!stated.is_number_unsigned() || stated > kMaxHeaderBytes ||
        !std::has_single_bit(stated.get<std::size_t>())) {
      refuse("{} is damaged: its general.alignment is no power of two", file_);
    }
    return stated.get<std::size_t>();
  }

  /// GGUF lists a tensor's dimensions from the innermost out.
  Tensor tensor(const std::string& name) {
    const auto rank = number<std::uint32_t>();
    if (rank < 1 || rank > kMaxRank)
      refuse("{}: {:.80} has {} dimensions: expected 1 to {}", file_, name, rank, kMaxRank);
    std::vector<std::int64_t> extents(rank);
    for (std::int64_t& extent : extents)
      extent = static_cast<std::int64_t>(count("elements along an axis", INT32_MAX));
    const auto id = number<std::uint32_t>();

    Tensor tensor{fmt::format("of type {}", id), static_cast<int>(rank), extents.back()};
    std::optional<DType> dtype;
    if (const auto* const type = std::ranges::find(ggml::kTypes, id, &ggml::Type::id);
        type != ggml::kTypes.end()) {
      if (extents[0] % type->weights != 0) {
        refuse("{}: {:.80} has rows of {}, which are not whole blocks of {}", file_, name,
               extents[0], type->name);
      }
      extents[0] = extents[0] / type->weights * type->bytes;
      tensor.type = type->name;
      dtype = DType::kUInt8;
    } else if (const auto* const other = std::ranges::find(kOtherTypes, id, &OtherType::id);
               other != kOtherTypes.end()) {
      tensor.type = other->name;
      dtype = other->dtype;
    }
    if (!dtype) return tensor;
    Shape shape;
    for (const std::int64_t extent : std::views::reverse(extents)) shape.push_back(extent);
    tensor.view = TensorView{nullptr, *dtype, shape};
    return tensor;
  }

  std::string_view bytes_;
  std::string file_;
  std::size_t at_ = 0;
  std::uint64_t tensor_count_ = 0, elements_ = 0;
};

}  // namespace

bool is_gguf(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  std::string start(kMagic.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == kMagic || path.extension() == ".gguf";
}

Files::Files(const std::filesystem::path& path) : name(path.string()) {
  const std::vector<std::string> series = series_of(path.filename().string(), ".gguf");
  for (const std::string& filename : series) {
    const std::filesystem::path part = path.parent_path() / filename;
    if (std::error_code ignored; !std::filesystem::exists(part, ignored)) {
      throw FileNotFound(fmt::format("{} is missing: it is part {} of {}", part.string(),
                                     parts.size() + 1, series.size()));
    }
    Header header(parts.emplace_back(part).bytes(), part.string());
    const json& own = header.metadata;
    // Merging the parts leaves a count of 0.
    if (const json count = own.value("split.count", json(0));
        count != series.size() && (count != 0 || series.size() > 1)) {
      refuse("{} is one of {} parts, but its name does not say so: expected one like {}",
             part.string(), count.is_number() ? count.dump() : "several",
             "model-00001-of-00002.gguf");
    }
    if (series.size() > 1 && own.value("split.no", json()) != parts.size() - 1)
      refuse("{} is another part than its name says", part.string());
    header.read_tensors(tensors);
    if (parts.size() == 1) metadata = std::move(header.metadata);
  }
  if (series.size() > 1 && metadata.value("split.tensors.count", json()) != tensors.size())
    refuse("the parts of {} do not belong together: they have {} tensors", name, tensors.size());
}

}  // namespace switchglu::gguf
