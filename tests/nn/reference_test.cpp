// The layer against MLX's own results.

#include <filesystem>

#include "checkpoint/checkpoint.h"
#include "tests/support/reference_data.h"
#include "tests/support/target.h"

namespace switchglu::test {
namespace {

SWITCHGLU_ON_EVERY_TARGET(Reference);

template <class T>
std::vector<T> floats_of(const TensorView& tensor) {
  std::vector<T> values(tensor.shape.elements());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = read_float(tensor.data, tensor.dtype, i);
  }
  return values;
}

/// A file's name holds the type that its inputs are exact in.
DType dtype_of(const std::string& name) {
  if (name.find("_bf16") != std::string::npos) return DType::kBFloat16;
  return name.find("_f16") != std::string::npos ? DType::kFloat16 : DType::kFloat32;
}

Batch batch_of(const Weights& tensors, DType dtype) {
  const TensorView& indices = tensors.at("indices");
  std::vector<std::int64_t> ids(indices.shape.elements());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    ids[i] = load_unaligned<std::uint32_t>(static_cast<const std::byte*>(indices.data) + 4 * i);
  }
  return {dtype,
          indices.shape[0],
          indices.shape[1],
          floats_of<float>(tensors.at("x")),
          ids,
          floats_of<float>(tensors.at("scores"))};
}

TEST_P(Reference, EveryLayerInItsOwnTypeAndInFloat32) {
  int files = 0;
  for (const auto& file : std::filesystem::directory_iterator(reference_dir() / "layers")) {
    const std::string name = file.path().stem();
    SCOPED_TRACE(name);
    const Checkpoint checkpoint(file.path());
    const Weights& tensors = checkpoint.tensors();
    for (const bool batch_invariant : {false, true}) {
      const auto layer =
          SwitchGLU::load(file.path(), "switch_mlp",
                          {.device = GetParam().device, .batch_invariant = batch_invariant});
      for (const DType dtype : {dtype_of(name), DType::kFloat32}) {
        Batch batch = batch_of(tensors, dtype);
        expect_close(run(layer, batch), floats_of<double>(tensors.at("expected")), dtype);
        batch.scores.clear();
        expect_close(run(layer, batch), floats_of<double>(tensors.at("expected_experts")), dtype);
      }
    }
    ++files;
  }
  EXPECT_GT(files, 0);
}

}  // namespace
}  // namespace switchglu::test
