// The gated activations as operators. tests/python checks their definitions against PyTorch's.

#include <cmath>

#include "ops/activation.h"
#include "switchglu/gated.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

using bench::Array;
using Kind = Activation::Kind;

class Gated : public OnEveryTarget {
 protected:
  static void expect_both_passes(const Activation& activation, DType dtype, std::int64_t rows,
                                 std::int64_t width, bool interleaved, std::size_t skew) {
    SCOPED_TRACE(testing::Message()
                 << to_string(activation.kind) << ' ' << to_string(dtype) << ' ' << rows << " x "
                 << width << (interleaved ? " interleaved" : ""));
    const Array gate_up = random_array(dtype, {rows, 2 * width}, skew);
    const Array y_gradient = random_array(dtype, {rows, width}, skew);
    const Array y(GetParam().device, dtype, {rows, width}, skew);
    const Array gradient(GetParam().device, dtype, {rows, 2 * width}, skew);
    const GateOptions options{.interleaved = interleaved, .max_isa = GetParam().isa};
    gated_activation(activation, gate_up.view(), y.mutable_view(), options);
    gated_activation_backward(activation, gate_up.view(), y_gradient.view(),
                              gradient.mutable_view(), options);

    const GateForm<double> form(activation);
    const auto sigmoid = [](double z) { return 1 / (1 + std::exp(-z)); };
    const std::vector<double> input = gate_up.read();
    std::vector<double> expected_y = y_gradient.read();
    std::vector<double> expected_gradient(input.size());
    for (std::int64_t i = 0; i < rows * width; ++i) {
      const std::int64_t gate = interleaved ? 2 * i : i + i / width * width;
      const std::int64_t up = gate + (interleaved ? 1 : width);
      const auto by = form.derivatives(input[gate], input[up], sigmoid);
      expected_gradient[gate] = by.gate * expected_y[i];
      expected_gradient[up] = by.up * expected_y[i];
      expected_y[i] = form(input[gate], input[up], sigmoid);
    }
    expect_close(y.read(), expected_y, dtype);
    expect_close(gradient.read(), expected_gradient, dtype);
    EXPECT_TRUE(y.guards_intact() && gradient.guards_intact());
  }
};

SWITCHGLU_ON_ALL_HARDWARE(Gated);

TEST_P(Gated, EveryActivationInEveryType) {
  for (const Kind kind :
       {Kind::kSwiGLU, Kind::kGeGLU, Kind::kClippedSwiGLU, Kind::kClampedSwiGLU}) {
    for (const DType dtype : kFloatTypes) {
      for (const bool interleaved : {false, true}) {
        expect_both_passes({kind, 1.25F, 2.5F}, dtype, 5, 72, interleaved, 0);
      }
    }
  }
}

static_assert(Activation{Kind::kClippedSwiGLU}.limit == 7 &&
              Activation{Kind::kClampedSwiGLU}.limit == 10);

TEST_P(Gated, AnyWidthAtAnyAlignment) {
  for (const std::int64_t width : {1, 7, 16, 33, 2048, 4104}) {
    for (const DType dtype : kFloatTypes) {
      for (const int variant : {0, 1, 2, 3}) {
        expect_both_passes({Kind::kClippedSwiGLU}, dtype, 9, width, variant % 2 == 1, variant / 2);
      }
    }
  }
}

TEST_P(Gated, NoElementsWithNullData) {
  const Device device = GetParam().device;
  EXPECT_NO_THROW(swiglu({nullptr, DType::kFloat16, {0, 8}, device},
                         {nullptr, DType::kFloat16, {0, 4}, device}));
  EXPECT_NO_THROW(geglu({nullptr, DType::kFloat16, {3, 0}, device},
                        {nullptr, DType::kFloat16, {3, 0}, device}));
}

TEST_P(Gated, WrongArgumentsAreRefused) {
  const Array gate_up = random_array(DType::kFloat32, {2, 8}, 0);
  const Array y(GetParam().device, DType::kFloat32, {2, 4});
  const auto with = [&](const auto& change) {
    return [&, change] {
      TensorView in = gate_up.view();
      MutableTensorView out = y.mutable_view();
      change(in, out);
      clamped_swiglu(in, out);
    };
  };
  EXPECT_NO_THROW(with([](auto&, auto&) {})());
  EXPECT_THAT(with([](auto& in, auto&) { in.shape = {2, 7}; }), refusal("an even last dimension"));
  EXPECT_THAT(with([](auto& in, auto&) { in.dtype = DType::kInt32; }), refusal("gate_up is int32"));
  EXPECT_THAT(with([](auto&, auto& out) { out.dtype = DType::kFloat16; }), refusal("y is float16"));
  EXPECT_THAT(with([](auto&, auto& out) { out.shape = {8}; }), refusal("y has shape [8]"));
  EXPECT_THAT(with([&](auto&, auto& out) { out.data = gate_up.mutable_view().data; }),
              refusal("y overlaps gate_up"));
  EXPECT_THAT([&] { clipped_swiglu(gate_up.view(), y.mutable_view(), 1, -1); },
              refusal("swiglu_limit is -1"));
  EXPECT_THAT(
      [&] { gated_activation_backward({}, gate_up.view(), gate_up.view(), y.mutable_view()); },
      refusal("y_gradient has shape [2, 8]"));
}

}  // namespace
}  // namespace switchglu::test
