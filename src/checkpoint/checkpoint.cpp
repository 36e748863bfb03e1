#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <system_error>
#include <utility>

#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/model.h"
#include "checkpoint/series.h"
#include "core/parse.h"
#include "core/refuse.h"

namespace switchglu {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".safetensors";
constexpr std::string_view kOnlyFile = "model.safetensors";

/// True of a broken link too, so that a half-finished download is reported and not passed over.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

Json read_json(const fs::path& path) {
  return Json::parse(MappedFile(path).bytes(), path.string());
}

/// Only the name is confined to the folder: the hub's cache links every file to a blob outside it.
std::set<fs::path> shards_in_index(const Json& weight_map, const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& [tensor, shard] : weight_map.members()) {
    const auto [name, is_new] = names.insert(shard.string());
    if (!is_new) continue;
    const fs::path relative = *name;
    if (relative.empty() || relative.has_root_path() || name->find('\0') != std::string::npos ||
        std::count(relative.begin(), relative.end(), "..") > 0) {
      shard.reject("a file inside the checkpoint's folder");
    }
  }
  std::set<fs::path> shards;
  for (const std::string& name : names) shards.insert(folder / name);
  if (shards.empty()) weight_map.reject("at least one tensor");
  return shards;
}

std::set<std::string> safetensors_in(const fs::path& folder) {
  std::error_code error;
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    if (name.ends_with(kExtension) && !name.starts_with('.')) names.insert(name);
  }
  if (error) refuse("{} cannot be read: {}", folder.string(), error.message());
  return names;
}

bool is_model_file(std::string_view name) { return name.starts_with("model"); }

/// Adapters and other copies of the weights may lie beside the files named model*.
std::set<fs::path> shards_in_folder(const fs::path& folder) {
  const std::set<std::string> names = safetensors_in(folder);
  if (names.empty()) {
    throw FileNotFound(fmt::format("{} has no {} files", folder.string(), kExtension));
  }
  const bool has_model = std::ranges::any_of(names, is_model_file);

  std::set<fs::path> shards;
  for (const std::string& name : names) {
    if ((has_model && !is_model_file(name)) || shards.contains(folder / name)) continue;
    for (const std::string& shard : series_of(name, kExtension)) shards.insert(folder / shard);
  }
  // transformers reads only model.safetensors, and mlx-lm the files that add to it too. One that
  // repeats its tensors, such as model.fp16.safetensors, is another copy.
  if (const fs::path only = folder / kOnlyFile; shards.size() > 1 && shards.contains(only)) {
    const Safetensors first(only);
    const auto repeats = [&](const auto& entry) { return first.tensors.contains(entry.first); };
    std::erase_if(shards, [&](const fs::path& shard) {
      return shard != only && std::ranges::any_of(Safetensors(shard).tensors, repeats);
    });
  }
  return shards;
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& path) {
  if (path.empty()) throw FileNotFound("the checkpoint's path is empty");
  if (path.native().find('\0') != std::string::npos) refuse("the path has a null character in it");
  if (path.filename() == "config.json")
    refuse("{} holds no weights: give its folder", path.string());
  if (gguf::is_gguf(path)) {
    open_gguf(path);
    return;
  }
  std::error_code ignored;
  const bool is_folder = fs::is_directory(path, ignored);
  const fs::path folder = is_folder ? path : path.parent_path();
  const fs::path index = is_folder ? folder / "model.safetensors.index.json" : path;
  const bool is_indexed = index.extension() == ".json" && is_present(index);

  if (is_indexed) {
    add_indexed(index, is_folder);
  } else if (is_folder) {
    for (const fs::path& shard : shards_in_folder(folder)) add(Safetensors(shard), shard);
  } else {
    add(Safetensors(path), path);
  }

  // A file that describes itself may lie beside some other model's config.json.
  const bool describes_itself =
      !is_folder && !is_indexed && (metadata_["mode"] || metadata_["activation"]);
  folder_ = folder;
  if (!describes_itself && is_present(folder / "config.json")) {
    files_.emplace_back(folder / "config.json");  // for `check_unchanged`
  }
  const Json config = describes_itself ? Json() : sidecar("config.json");
  config_ = config ? Config::of_model(config, quantizer_settings()) : Config::of_layer(metadata_);
}

void Checkpoint::open_gguf(const fs::path& path) {
  const gguf::Files files(path);
  config_ =
      Config::of_model(Json::parse(gguf::write_config(files), files.name + ", as a config.json"));
  gguf::Tensors translated(files, config_);
  add(translated.readable, translated.foreign, path);
  copies_ = std::move(translated.copies);
  files_ = files.parts;
}

std::string Checkpoint::module_of(std::string_view prefix, bool is_block) const {
  constexpr std::string_view kBlock = "blk.";
  if (!config_.is_gguf() || !prefix.starts_with(kBlock)) return std::string(prefix);
  const std::string& experts = config_.family().tensors.experts;
  return fmt::format("model.layers.{}.{}", prefix.substr(kBlock.size()),
                     is_block ? experts.substr(0, experts.find('.')) : experts);
}

Json Checkpoint::quantizer_settings() const {
  for (const auto* name : {"quantize_config.json", "quant_config.json"}) {
    if (Json settings = sidecar(name)) return settings;
  }
  return sidecar("hf_quant_config.json")["quantization"];
}

Checkpoint::Checkpoint(Weights tensors, Config config)
    : tensors_(std::move(tensors)), catalog_(catalog_of(tensors_)), config_(std::move(config)) {}

Json Checkpoint::sidecar(std::string_view name) const {
  return folder_ && is_present(*folder_ / name) ? read_json(*folder_ / name) : Json();
}

void Checkpoint::add_indexed(const fs::path& index, bool may_be_stale) {
  const fs::path folder = index.parent_path();
  const Json weight_map = read_json(index)["weight_map"];
  const std::set<fs::path> shards = shards_in_index(weight_map, folder);
  // Saving one file over shards, transformers deletes those but leaves their index. Converters
  // copy their source's index beside shards of their own.
  if (may_be_stale && std::ranges::none_of(shards, is_present)) {
    const std::set<std::string> names = safetensors_in(folder);
    if (std::ranges::any_of(names, is_model_file)) {
      for (const fs::path& shard : shards_in_folder(folder)) add(Safetensors(shard), shard);
      return;
    }
  }

  std::map<fs::path, Safetensors> files;
  for (const fs::path& shard : shards) files.emplace(shard, shard);
  const auto entries = weight_map.members();
  // Where several shards have a tensor, the index chooses.
  std::set<std::string, std::less<>> placed;
  for (const auto& [tensor, shard] : entries) {
    if (files.at(folder / shard.string()).tensors.contains(tensor)) placed.insert(tensor);
  }
  for (auto& [path, file] : files) {
    std::erase_if(file.tensors, [&, &here = path](const auto& entry) {
      return placed.contains(entry.first) && folder / weight_map[entry.first].string() != here;
    });
    add(std::move(file), path);
  }

  for (const auto& [tensor, shard] : entries) {
    // A writer may drop a whole top-level module, such as a tied head or a draft model.
    const std::string_view top = std::string_view(tensor).substr(0, tensor.find('.'));
    if (catalog_.contains(tensor) || is_leftover(tensor) ||
        (top != tensor && entries_under(catalog_, top).empty())) {
      continue;
    }
    absent_.emplace(tensor, fmt::format("{} puts {} in {}, which does not have it", index.string(),
                                        tensor, shard.string()));
  }
  // An index that is mostly wrong is another checkpoint's, with shards of the same names.
  if (may_be_stale && 2 * absent_.size() > entries.size()) absent_.clear();
}

void Checkpoint::add(Safetensors shard, const fs::path& path) {
  add(shard.tensors, shard.foreign, path);
  if (files_.empty()) metadata_ = shard.metadata;
  files_.push_back(shard.file);
}

void Checkpoint::add(Weights& tensors, ForeignTensors& foreign, const fs::path& path) {
  const auto enter = [&](const std::string& name, int rank) {
    if (!catalog_.emplace(name, rank).second) {
      refuse("the tensor {} is in {} and in another file of the checkpoint", name, path.string());
    }
  };
  for (const auto& [name, tensor] : tensors) enter(name, tensor.shape.rank());
  for (const auto& [name, tensor] : foreign) enter(name, tensor.rank);
  // Merging moves the nodes themselves, so the catalog's views of their names stay valid.
  tensors_.merge(tensors);
  foreign_.merge(foreign);
}

void Checkpoint::keep_only(std::string_view module) {
  check_unchanged();
  const std::string prefix = std::string(module) + ".";
  const auto is_outside = [&](const auto& entry) { return !entry.first.starts_with(prefix); };
  std::erase_if(catalog_, is_outside);
  std::erase_if(tensors_, is_outside);
  std::erase_if(files_, [&](const MappedFile& file) {
    return std::ranges::none_of(tensors_,
                                [&](const auto& entry) { return file.holds(entry.second.data); });
  });
  for (MappedFile& file : files_) file = file.kept_open();
}

void Checkpoint::check_readable(std::string_view prefix) const {
  for (const auto& [name, refusal] : entries_under(absent_, prefix)) refuse("{}", refusal);
  for (const auto& [name, tensor] : entries_under(foreign_, prefix)) {
    if (is_leftover(name)) continue;
    if (tensor.rank > Shape::kMaxRank)
      refuse("{} has {} dimensions, which no supported format has", name, tensor.rank);
    refuse("{} is {}, which is not a supported type", name, tensor.dtype);
  }
}

}  // namespace switchglu
