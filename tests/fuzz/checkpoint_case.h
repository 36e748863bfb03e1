#pragma once

// A whole checkpoint in one string, for a fuzzer to change. A line "@NAME" starts one of its files,
// and "@tensors" starts a model.safetensors that is given by lines such as
//
//     mlp.experts.{0,1}.{gate,up,down}_proj.scales F16 44 64 2
//
// with the names, the type, a byte to fill the data with, and the shape. The header's offsets then
// stay right, so that changes reach the importers. A string that starts with "GGUF" is such a
// file's header, and gets data to follow it.

#include <functional>
#include <string_view>

#include "checkpoint/checkpoint.h"

namespace switchglu::test {

struct Loaded {
  int layers = 0;
  int blocks = 0;
  int models = 0;

  friend bool operator==(const Loaded&, const Loaded&) = default;
};

/// Loads the checkpoint in every way, and runs whatever loads. Any exception but a refusal at load
/// escapes.
Loaded try_checkpoint(std::string_view text);

/// Writes the checkpoint, and calls `visit` with it.
void open_checkpoint(std::string_view text, const std::function<void(const Checkpoint&)>& visit);

}  // namespace switchglu::test
