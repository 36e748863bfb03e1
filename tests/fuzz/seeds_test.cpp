// The fuzzer's seeds load, so its changes start from deep inside the reader.

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <iterator>

#include "tests/fuzz/checkpoint_case.h"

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
  EXPECT_EQ(all.blocks, 5);
  EXPECT_EQ(all.models, 3);
}

}  // namespace
}  // namespace switchglu::test
