// Imported matrices decode to what MLX's own `dequantize` gave.

#include <gtest/gtest.h>

#include <cmath>
#include <filesystem>
#include <string>

#include "checkpoint/import.h"
#include "core/floats.h"
#include "testing/reference.h"
#include "tests/support/reference_data.h"

namespace switchglu::test {
namespace {

/// The tensors of one case, as a stack of one expert called "case".
Weights as_one_expert(const Weights& file, const std::string& name) {
  Weights weights;
  for (const std::string suffix : {".weight", ".scales", ".biases", ".global_scale"}) {
    const auto found = file.find(name + suffix);
    if (found == file.end()) continue;
    TensorView tensor = found->second;
    tensor.shape = {1};
    for (const std::int64_t extent : found->second.shape) tensor.shape.push_back(extent);
    weights.emplace("case" + suffix, tensor);
  }
  return weights;
}

void expect_decodes_to(const StoredProjection& projection, const TensorView& expected) {
  const std::int64_t columns = expected.shape[1];
  ASSERT_EQ(projection.spec.rows, expected.shape[0]);
  ASSERT_EQ(projection.spec.columns, columns);
  const reference::Matrix matrix(projection, 0);
  for (std::int64_t row = 0; row < projection.spec.rows; ++row) {
    const std::vector<double> actual = matrix.row(row);
    for (std::int64_t column = 0; column < columns; ++column) {
      // MLX rounds the product to float32 before it adds the offset.
      const Format& format = projection.spec.format;
      const std::int64_t group = row * projection.spec.groups() + column / format.group_size;
      const std::byte* offsets = matrix.stored().offsets;
      const double offset = offsets ? read_float(offsets, format.offset_type, group) : 0;
      const double value = read_float(expected.data, expected.dtype, row * columns + column);
      ASSERT_NEAR(actual[column], value, 0x1p-22 * (std::abs(value) + std::abs(offset)))
          << "row " << row << ", column " << column;
    }
  }
}

TEST(Dequantize, MatchesMlx) {
  constexpr std::string_view kResult = ".dequantized";
  std::string cases;
  for (const auto& entry : std::filesystem::directory_iterator(reference_dir() / "quantize")) {
    const Checkpoint file(entry.path());
    const std::string mode = entry.path().stem().string();
    for (const auto& [result, expected] : file.tensors()) {
      if (!result.ends_with(kResult)) continue;
      const std::string name = result.substr(0, result.size() - kResult.size());
      SCOPED_TRACE(testing::Message() << mode << ' ' << name);
      const Weights weights = as_one_expert(file.tensors(), name);
      const auto group_size =
          static_cast<int>(expected.shape[1] / weights.at("case.scales").shape[-1]);
      expect_decodes_to(
          import_projection(weights, "case", {.mode = mode, .group_size = group_size}), expected);
      cases.append(mode).append(" ").append(name).append(";");
    }
  }
  for (const char* needed : {"mxfp4 codes;", "mxfp8 codes;", "nvfp4 codes;", "nvfp4 global;"}) {
    EXPECT_NE(cases.find(needed), std::string::npos) << needed;
  }
}

}  // namespace
}  // namespace switchglu::test
