// The products on weights in place, and the sorts. tests/python checks their meaning against MLX.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checkpoint/import.h"
#include "ops/backend.h"
#include "switchglu/gather.h"
#include "testing/reference.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

using bench::Array;
using bench::row_of;

class Gather : public OnEveryTarget {
 protected:
  struct Case {
    DType dtype;
    std::int64_t tokens;
    std::size_t skew = 0;
  };

  /// Both products, on the gate of a layer with `rows` outputs.
  static void expect_right(const Format& format, std::int64_t experts, std::int64_t rows,
                           std::int64_t columns, const std::vector<Case>& cases) {
    SCOPED_TRACE(testing::Message() << to_string(format) << ", " << rows << " x " << columns);
    GluSpec spec = make_glu_spec(format, experts, columns, format.group_size);
    spec.gate.rows = rows;
    const SyntheticGlu synthetic(spec);
    const std::string module = "switch_mlp.gate_proj";
    const StoredProjection stored = import_projection(
        synthetic.weights(), module,
        {.mode = std::string(format.info().mode), .group_size = format.group_size});
    for (const Case& one : cases) {
      std::vector<Array> parts;
      for (const char* part : {".weight", ".scales", ".biases"}) {
        const auto found = synthetic.weights().find(module + part);
        if (found != synthetic.weights().end()) parts.push_back(copy_of(found->second, one.skew));
      }
      expect_right(stored,
                   {parts[0].view(), parts[1].view(),
                    parts.size() > 2 ? std::optional(parts[2].view()) : std::nullopt},
                   one);
    }
  }

 private:
  static void expect_right(const StoredProjection& stored, const Quantized& w, const Case& one) {
    constexpr int kTopK = 2;
    const auto [dtype, tokens, skew] = one;
    SCOPED_TRACE(testing::Message() << tokens << " tokens of " << to_string(dtype));
    const MatrixSpec& spec = stored.spec;
    std::vector<std::int64_t> ids = bench::random_ids(tokens, kTopK, spec.experts, 0);
    if (tokens > 1) ids[1] = -1, ids[2] = spec.experts;
    Array indices(GetParam().device, DType::kInt64, {tokens, kTopK});
    indices.write(ids);
    const Array x = random_array(dtype, {tokens, 1, 1, spec.columns}, skew);
    const Array up = random_array(dtype, {tokens, kTopK, 1, spec.rows}, skew);
    const Quantization how{std::string(spec.format.info().mode), spec.format.group_size};

    const auto result = [&](const auto& product, const auto& run) {
      const Needs needed = needs(product);
      const Array y(GetParam().device, one.dtype, needed.shape, one.skew);
      const Array workspace = workspace_of(needed.workspace_bytes);
      run(product, y.mutable_view(), context_of(workspace), GetParam().options());
      EXPECT_TRUE(y.guards_intact() && workspace.guards_intact());
      return y.read();
    };
    const auto plain = result(GatherQmm{x.view(), w, how, {}, indices.view()}, gather_qmm);
    const auto fused =
        result(FusedGate{x.view(), w, indices.view(), up.view(), how}, fused_gate_qmv_silu_mul);

    const std::vector<double> inputs = x.read();
    std::vector<double> expected_plain;
    std::vector<double> expected_fused = up.read();
    for (std::int64_t pair = 0; pair < std::ssize(ids); ++pair) {
      for (const double gate :
           reference::linear(stored, ids[pair], row_of(inputs, tokens, pair / kTopK))) {
        expected_fused[expected_plain.size()] *= gate / (1 + std::exp(-gate));
        expected_plain.push_back(gate);
      }
    }
    expect_close(plain, expected_plain, dtype);
    expect_close(fused, expected_fused, dtype);
  }
};

SWITCHGLU_ON_ALL_HARDWARE(Gather);

TEST_P(Gather, EveryFormatInEveryType) {
  for (Format format : all_formats()) {
    if (!format.info().has_unpacked_ops) continue;
    if (format.info().has_offsets) format.offset_type = format.scale_type;
    for (const DType dtype : kFloatTypes) {
      expect_right(format, 3, 43, std::int64_t{320 / format.group_size | 1} * format.group_size,
                   {{dtype, 1}, {dtype, 9, 1}});
    }
  }
}

/// On a GPU these are sorted first, and the widest take several stages.
TEST_P(Gather, ManyRowsShareAnExpert) {
  const Format format = make_format("affine", 4, 64, DType::kBFloat16);
  expect_right(format, 4, 259, 1088, {{DType::kBFloat16, 70}, {DType::kFloat32, 67, 1}});
  expect_right(format, 40, 37, 8256, {{DType::kFloat16, 60}});
  expect_right(make_format("mxfp8", 0, 0, DType::kFloat16), 3, 130, 992, {{DType::kFloat16, 90}});
}

TEST_P(Gather, MoreRowsThanOneChunk) {
  expect_right(make_format("affine", 3, 32, DType::kFloat16), 5, 3, 32,
               {{DType::kFloat16, kMaxChunkPairs / 2 + 77}});
}

TEST_P(Gather, SortIsStableAndUnsortUndoesIt) {
  constexpr int kTopK = 3;
  for (const auto& [tokens, columns] : {std::pair{1, 8}, {50, 33}, {9000, 4}}) {
    const int pairs = tokens * kTopK;
    std::vector<std::int64_t> ids = bench::random_ids(tokens, kTopK, kMaxExperts / 13, 0);
    for (std::int64_t& id : ids) id *= 13;
    ids[0] = -1;
    const Device device = GetParam().device;
    Array indices(device, DType::kInt32, {tokens, kTopK});
    indices.write(ids);
    const Array x = random_array(DType::kFloat16, {tokens, 1, 1, columns}, tokens % 4);
    const GatherSort sort{x.view(), indices.view()};
    const Array rows(device, DType::kFloat16, needs(sort).shape);
    const Array sorted_ids(device, DType::kInt32, {pairs});
    const Array places(device, DType::kInt32, {pairs});
    const Array back(device, DType::kFloat16, rows.view().shape);
    const Array workspace = workspace_of(needs(sort).workspace_bytes);
    gather_sort(sort, {rows.mutable_view(), sorted_ids.mutable_view(), places.mutable_view()},
                context_of(workspace));
    scatter_unsort(rows.view(), places.view(), back.mutable_view());

    std::vector<int> order(pairs);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int i) { return static_cast<unsigned>(ids[i]); });
    const auto [got_ids, got_places] = std::pair{sorted_ids.read_ints(), places.read_ints()};
    const auto [inputs, unsorted] = std::pair{x.read(), back.read()};
    for (int place = 0; place < pairs; ++place) {
      const int pair = order[place];
      ASSERT_EQ(got_ids[place], ids[pair]);
      ASSERT_EQ(got_places[pair], place);
      ASSERT_TRUE(
          std::ranges::equal(row_of(unsorted, pairs, pair), row_of(inputs, tokens, pair / kTopK)));
    }
    for (const Array* array : {&rows, &sorted_ids, &places, &back, &workspace}) {
      EXPECT_TRUE(array->guards_intact());
    }
  }
}

}  // namespace
}  // namespace switchglu::test
