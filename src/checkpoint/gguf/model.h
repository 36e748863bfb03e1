#pragma once

// A GGUF file as the checkpoint that llama.cpp's converter made it of. Its metadata becomes a
// config.json, and its tensors get MLX's names, so the rest of the loader needs no second case.
// A quantized weight is the tensor `MODULE.TYPE`, such as `lm_head.Q6_K`, of its rows' blocks.

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.h"
#include "families/model_config.h"

namespace switchglu::gguf {

struct Files;

inline constexpr std::string_view kNgramTable = "per_layer_token_embd";

/// Goes by a file's first bytes as well as its name, since Ollama's files have no extension.
bool is_gguf(const std::filesystem::path& path);

/// Returns the config.json of the file's model. Refuses a dense model, and an architecture that no
/// family has.
std::string write_config(const Files& files);

/// Returns the keys that start with "tokenizer.", as a JSON object.
std::string read_tokenizer(const std::filesystem::path& path);

struct Tensors {
  Tensors(const Files& files, const ModelConfig& config);

  Weights readable;  ///< pointing into the files, or into `copies`
  ForeignTensors foreign;
  std::vector<std::vector<std::byte>> copies;  ///< of the few small ones that had to be changed
};

}  // namespace switchglu::gguf
