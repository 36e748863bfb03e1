#include "tests/fuzz/checkpoint_case.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <sstream>
#include <vector>

#include "checkpoint/import.h"
#include "checkpoint/plain.h"
#include "switchglu/model.h"
#include "switchglu/moe_block.h"

namespace switchglu::test {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxNames = 16;
constexpr std::size_t kMaxBytes = 1 << 20;

void expand(const std::string& pattern, std::vector<std::string>& names) {  // NOLINT(*-recursion)
  const std::size_t open = pattern.find('{');
  const std::size_t close = pattern.find('}', open);
  if (close == std::string::npos) {
    names.push_back(pattern);
    return;
  }
  std::istringstream choices(pattern.substr(open + 1, close - open - 1) + ',');
  for (std::string choice; names.size() < kMaxNames && std::getline(choices, choice, ',');) {
    expand(pattern.substr(0, open) + choice + pattern.substr(close + 1), names);
  }
}

std::string safetensors_of(const std::string& description) {
  std::vector<std::string> entries;
  std::string data;
  std::istringstream lines(description);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string pattern;
    std::string dtype;
    int fill = 0;
    if (!(words >> pattern >> dtype >> fill)) continue;
    const std::vector<std::size_t> shape(std::istream_iterator<std::size_t>(words), {});
    std::size_t bytes = dtype.ends_with("64") ? 8 : dtype.ends_with("32") ? 4 : 1;  // NOLINT
    if (dtype.ends_with("16")) bytes = 2;
    // Only an integer's lowest byte is set, so that it can be a size.
    const std::size_t stride = dtype == "I64" ? bytes : 1;
    for (const std::size_t extent : shape) bytes *= extent;
    std::vector<std::string> names;
    expand(pattern, names);
    for (const std::string& name : names) {
      if (bytes > kMaxBytes - data.size()) break;
      const std::size_t begin = data.size();
      data.resize(begin + bytes);
      for (std::size_t i = begin; i < data.size(); i += stride) data[i] = static_cast<char>(fill);
      entries.push_back(fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                                    name, dtype, fmt::join(shape, ","), begin, data.size()));
    }
  }
  const std::string header = fmt::format("{{{}}}", fmt::join(entries, ","));
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

class Folder {
 public:
  explicit Folder(std::string_view text) {
    constexpr std::array kNames{"config.json",
                                "generation_config.json",
                                "hf_quant_config.json",
                                "model.safetensors",
                                "model.safetensors.index.json",
                                "quantize_config.json",
                                "tensors"};
    fs::create_directory(folder_);
    if (text.starts_with("GGUF")) {
      path_ /= "model.gguf";
      std::ofstream(path_, std::ios::binary) << text << std::string(2 * kMaxBytes, '!');
      return;
    }
    for (const std::string_view name : kNames) {
      const std::size_t at = text.find(fmt::format("@{}\n", name));
      if (at == std::string_view::npos) continue;
      const std::string_view rest = text.substr(at + name.size() + 2);
      const std::string content(rest.substr(0, rest.find("\n@")));
      const bool is_described = name == "tensors";
      std::ofstream(path_ / (is_described ? "model.safetensors" : name), std::ios::binary)
          << (is_described ? safetensors_of(content) : content);
    }
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path folder_ = fs::temp_directory_path() / fmt::format("switchglu-case-{}", getpid());
  fs::path path_ = folder_;
};

template <class Load>
auto unless_refused(const Load& load) -> std::optional<decltype(load())> {
  try {
    return load();
  } catch (const InvalidInput&) {
    return std::nullopt;
  } catch (const FileNotFound&) {
    return std::nullopt;
  }
}

/// Calls `forward(x, y, context)` for one token.
template <class Forward>
void run(std::int64_t hidden, const Plan& plan, const Forward& forward) {
  const std::vector<float> x(hidden, 1);
  std::vector<float> y(hidden);
  const auto workspace = allocate(Device::cpu(), plan.workspace_bytes);
  forward(TensorView{x.data(), DType::kFloat32, {1, hidden}},
          MutableTensorView{y.data(), DType::kFloat32, {1, hidden}},
          Context{workspace.get(), plan.workspace_bytes});
}

bool try_layer(const fs::path& path, const std::string& prefix) {
  const auto layer = unless_refused([&] { return SwitchGLU::load(path, prefix); });
  if (!layer) return false;
  run(layer->hidden_size(), layer->plan(1, 1),
      [&](const auto& x, const auto& y, const Context& context) {
        const std::int64_t last = layer->num_experts() - 1;
        const float score = 1;
        layer->forward(x, {&last, DType::kInt64, {1, 1}},
                       TensorView{&score, DType::kFloat32, {1, 1}}, y, context);
      });
  return true;
}

bool try_block(const fs::path& path, const std::string& prefix) {
  const auto block = unless_refused([&] { return MoeBlock::load(path, prefix); });
  if (!block) return false;
  run(block->hidden_size(), block->plan(1),
      [&](const auto& x, const auto& y, const Context& context) { block->forward(x, y, context); });
  return true;
}

bool try_model(const fs::path& path) {
  const auto model = unless_refused([&] { return Model::load(path); });
  return model && std::ssize(model->logits(std::array{0})) == model->vocab_size();
}

}  // namespace

void open_checkpoint(std::string_view text, const std::function<void(const Checkpoint&)>& visit) {
  const Folder folder(text);
  visit(Checkpoint(folder.path()));
}

Loaded try_checkpoint(std::string_view text) {
  const Folder folder(text);
  const auto checkpoint = unless_refused([&] { return Checkpoint(folder.path()); });
  if (!checkpoint) return {};
  const auto prefixes = unless_refused([&] { return list_layers(*checkpoint); });
  unless_refused([&] { return plain_tensors(*checkpoint); });
  Loaded loaded{.models = try_model(folder.path()) ? 1 : 0};
  for (const std::string& prefix : prefixes.value_or(std::vector<std::string>())) {
    loaded.layers += try_layer(folder.path(), prefix) ? 1 : 0;
    const std::string parent = prefix.substr(0, prefix.rfind('.'));
    loaded.blocks += try_block(folder.path(), prefix) || try_block(folder.path(), parent) ? 1 : 0;
  }
  return loaded;
}

}  // namespace switchglu::test
