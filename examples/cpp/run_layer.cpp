// Runs two tokens through one layer of a checkpoint, on the CPU.
//
//     run_layer tests/data/models/gpt_oss model.layers.0.mlp.experts

#include <switchglu/switch_glu.h>

#include <cmath>
#include <cstdint>
#include <exception>
#include <iostream>
#include <vector>

namespace {

using switchglu::DType;

constexpr std::int64_t kTokens = 2;
constexpr int kTopK = 2;

void run(const switchglu::SwitchGLU& layer) {
  const std::int64_t hidden = layer.hidden_size();
  std::vector<float> x(kTokens * hidden);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = std::sin(static_cast<float>(i));
  const std::vector<std::int32_t> indices{0, 1, 1, -1};  // The second token has only one expert.
  const std::vector<float> scores{0.75F, 0.25F, 1.0F, 0.0F};
  std::vector<float> y(x.size());

  // The caller owns the workspace. One that is sized for the largest call serves every other.
  const switchglu::Plan plan = layer.plan(kTokens, kTopK, DType::kFloat32);
  const auto workspace = switchglu::allocate(layer.device(), plan.workspace_bytes);

  layer.forward({x.data(), DType::kFloat32, {kTokens, hidden}},
                {indices.data(), DType::kInt32, {kTokens, kTopK}},
                switchglu::TensorView{scores.data(), DType::kFloat32, {kTokens, kTopK}},
                {y.data(), DType::kFloat32, {kTokens, hidden}},
                {.workspace = workspace.get(), .workspace_bytes = plan.workspace_bytes});

  std::cout << "path=" << to_string(plan.path) << " kernel=" << plan.kernel << '\n';
  for (std::int64_t token = 0; token < kTokens; ++token) {
    std::cout << "y[" << token << "] = " << y[token * hidden] << ", ...\n";
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: run_layer CHECKPOINT PREFIX\n";
    return 2;
  }
  try {
    run(switchglu::SwitchGLU::load(argv[1], argv[2]));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
