#include "bench/dense_rate.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <library_types.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "bench/array.h"
#include "core/random.h"
#include "cuda/runtime.h"

namespace switchglu::bench {
namespace {

// The three functions and three constants of cublas_api.h that one GEMM needs.
using Create = int(void** handle);
using Destroy = int(void* handle);
using Gemm = int(void* handle, int transpose_a, int transpose_b, int m, int n, int k,
                 const void* alpha, const void* a, cudaDataType a_type, int a_pitch, const void* b,
                 cudaDataType b_type, int b_pitch, const void* beta, void* c, cudaDataType c_type,
                 int c_pitch, int compute_type, int algorithm);
constexpr int kComputeFloat32 = 68;
constexpr int kComputeTf32 = 77;
constexpr int kDefaultAlgorithm = -1;

constexpr int kSize = 4096;
constexpr int kGemms = 16;

template <class Function>
Function* function_in(void* library, const char* name) {
  return library == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(library, name));
}

}  // namespace

std::optional<double> cublas_flop_rate(Device device, DType dtype) {
  const std::string name = "libcublas.so." + std::to_string(CUDART_VERSION / 1000);
  void* library = dlopen(name.c_str(), RTLD_LAZY);
  auto* create = function_in<Create>(library, "cublasCreate_v2");
  auto* destroy = function_in<Destroy>(library, "cublasDestroy_v2");
  auto* gemm = function_in<Gemm>(library, "cublasGemmEx");
  void* handle = nullptr;
  if (create == nullptr || destroy == nullptr || gemm == nullptr || create(&handle) != 0) return {};
  const std::unique_ptr<void, Destroy*> owner(handle, destroy);

  std::vector<float> values(std::size_t{kSize} * kSize);
  Random random(0);
  for (float& value : values) value = random.uniform(-1, 1);
  Array operand(device, dtype, {kSize, kSize});
  const Array result(device, dtype, {kSize, kSize});
  operand.write(values);

  const cudaDataType half_type = dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
  const cudaDataType type = dtype == DType::kFloat32 ? CUDA_R_32F : half_type;
  const int compute_type = dtype == DType::kFloat32 ? kComputeTf32 : kComputeFloat32;
  const float one = 1;
  const float zero = 0;
  double rate = 0;
  for (int attempt = 0; attempt < 5; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kGemms; ++i) {
      const void* a = operand.view().data;
      if (gemm(handle, 1, 0, kSize, kSize, kSize, &one, a, type, kSize, a, type, kSize, &zero,
               result.mutable_view().data, type, kSize, compute_type, kDefaultAlgorithm) != 0) {
        return {};
      }
    }
    cuda::check(cudaDeviceSynchronize(), "multiplying dense matrices");
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    rate = std::max(rate, 2.0 * kSize * kSize * kSize * kGemms / took.count());
  }
  return rate;
}

}  // namespace switchglu::bench
