// The fuzzer's seeds load, so its changes start from deep inside the reader.

#include <gtest/gtest.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "checkpoint/export.h"
#include "checkpoint/import.h"
#include "core/random.h"
#include "ops/backend.h"
#include "tests/fuzz/checkpoint_case.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

TEST(Seeds, EachLoadsAndSurvivesBeingCutShort) {
  Loaded all;
  for (const auto& seed :
       std::filesystem::directory_iterator(SWITCHGLU_TEST_DATA "/../fuzz/seeds")) {
    SCOPED_TRACE(seed.path());
    std::ifstream file(seed.path(), std::ios::binary);
    const std::string text(std::istreambuf_iterator<char>(file), {});
    const Loaded loaded = try_checkpoint(text);
    EXPECT_GT(loaded.layers, 0);
    all.blocks += loaded.blocks;
    all.models += loaded.models;
    for (std::size_t length = 0; length < text.size(); length += text.size() / 16) {
      EXPECT_NO_THROW(try_checkpoint(text.substr(0, length)));
    }
  }
  EXPECT_EQ(all.blocks, 7);
  EXPECT_EQ(all.models, 5);
}

using Importing = OnEveryTarget;
SWITCHGLU_ON_EACH_DEVICE(Importing);

/// Copies the tensors to `device` with noise in them, so that a misplaced element shows.
OwnedWeights noisy_copy(const Weights& weights, Device device) {
  OwnedWeights copy;
  Random random(1);
  for (auto [name, tensor] : weights) {
    auto bytes = download<std::uint8_t>(Device::cpu(), tensor.data,
                                        static_cast<std::int64_t>(tensor.bytes()));
    const bool is_index = name.ends_with("g_idx") || name.ends_with("shape") ||
                          (name.ends_with("qzeros") && bytes[0] != 9);
    const bool has_any_bits = tensor.dtype == DType::kInt32;
    for (std::uint8_t& byte : bytes)
      byte ^= is_index ? 0 : random.bits() % (has_any_bits ? 256 : 4);
    tensor.data = copy.memory.emplace_back(upload<std::uint8_t>(device, bytes)).get();
    tensor.device = device;
    copy.tensors.emplace(name, tensor);
  }
  return copy;
}

TEST_P(Importing, EverySchemeConvertsOnTheDeviceThatHoldsIt) {
  for (const auto& seed :
       std::filesystem::directory_iterator(SWITCHGLU_TEST_DATA "/../fuzz/seeds")) {
    // ggml's blocks are read only on the host.
    if (seed.path().filename().string().starts_with("gguf")) continue;
    SCOPED_TRACE(seed.path());
    std::ifstream file(seed.path(), std::ios::binary);
    open_checkpoint(
        std::string(std::istreambuf_iterator<char>(file), {}), [](const Checkpoint& stored) {
          const auto imported_on = [&](Device device) {
            const OwnedWeights copy = noisy_copy(stored.tensors(), device);
            const Checkpoint checkpoint(copy.tensors, stored.config());
            const StoredGlu layer = import_glu(checkpoint, list_layers(stored).front(), {});
            EXPECT_EQ(layer.banks.front().up.read(0).device, device);
            return export_glu(layer, Device::cpu());
          };
          const OwnedWeights expected = imported_on(Device::cpu());
          const OwnedWeights actual = imported_on(GetParam().device);
          for (const auto& [name, tensor] : expected.tensors) {
            EXPECT_EQ(std::memcmp(actual.tensors.at(name).data, tensor.data, tensor.bytes()), 0)
                << name;
          }
        });
  }
}

}  // namespace
}  // namespace switchglu::test
