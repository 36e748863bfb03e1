#include "nn/decoder/part_weights.h"

#include <algorithm>

#include "nn/chunks.h"

namespace switchglu::nn {

namespace {

/// Each GEMM's result follows the last one's.
std::ptrdiff_t result_bytes(const Forward& pass, const PackedMatrix& matrix) {
  return pass.batch.tokens * matrix.spec.rows * static_cast<int>(size_of(pass.dtype));
}

}  // namespace

int Linear::outputs() const {
  int count = 0;
  for (const PackedMatrix& matrix : matrices_) count += static_cast<int>(matrix.spec.rows);
  return count;
}

std::size_t Linear::workspace_bytes(const Forward& pass) const {
  std::size_t bytes = 0;
  for (const PackedMatrix& matrix : matrices_) {
    bytes = std::max(bytes,
                     gemm_workspace_bytes(pass.backend, {matrix, pass.batch.tokens, pass.dtype}));
  }
  return bytes;
}

Gemm Linear::gemm(const Forward& pass, int index, const void* x, void* y,
                  const DeferredNorms& norms) const {
  auto* to = static_cast<std::byte*>(y);
  for (const PackedMatrix& earlier : matrices_.first(y == nullptr ? 0 : index))
    to += result_bytes(pass, earlier);
  return {matrices_[index], pass.batch.tokens, pass.dtype, x,        to,
          pass.dtype,       nullptr,           norms,      index > 0};
}

void Linear::forward(const Forward& pass, const void* x, void* y, const PackedMatrix* next,
                     const DeferredNorms& norms) const {
  for (int index = 0; index < gemm_count(); ++index) {
    Gemm each = gemm(pass, index, x, y, norms);
    each.next = next;
    run_gemm(pass.backend, each, pass.context);
  }
}

Strided Linear::columns(const Forward& pass, const void* y, int first) const {
  const auto* from = static_cast<const std::byte*>(y);
  for (const PackedMatrix& matrix : matrices_) {
    const auto rows = static_cast<int>(matrix.spec.rows);
    if (first < rows) return {from + first * size_of(pass.dtype), rows};
    first -= rows;
    from += result_bytes(pass, matrix);
  }
  return {};
}

PartWeights::PartWeights(const std::vector<SlotContents>& linears,
                         const std::vector<std::vector<float>>& arrays, Device device) {
  SlotContents matrices;
  for (const SlotContents& linear : linears) {
    matrices.insert(matrices.end(), linear.begin(), linear.end());
    starts_.push_back(matrices.size());
  }
  const auto padded = [](const std::vector<float>& array) {
    return round_up(array.size(), kAlignment / sizeof(float));
  };
  std::vector<float> floats;
  for (const std::vector<float>& array : arrays) {
    floats.insert(floats.end(), array.begin(), array.end());
    floats.resize(padded(floats));
  }
  buffer_ = pack({&matrices, matrices.empty() ? 0U : 1U}, {.device = device}, floats);
  for (const float* at = buffer_.floats; const std::vector<float>& array : arrays) {
    arrays_.push_back(array.empty() ? nullptr : at);
    at += padded(array);
  }
}

Linear PartWeights::linear(int index) const {
  return Linear(
      std::span(buffer_.matrices).subspan(starts_[index], starts_[index + 1] - starts_[index]));
}

std::size_t PartWeights::token_bytes() const {
  std::size_t bytes = 0;
  for (const PackedMatrix& matrix : buffer_.matrices) bytes += matrix.spec.expert_bytes();
  return bytes;
}

}  // namespace switchglu::nn
