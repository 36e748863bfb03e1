#include "layer/execute.h"

#include <algorithm>
#include <cstdio>

#include "core/arithmetic.h"
#include "core/refuse.h"

namespace switchglu {
namespace {

template <class Void>
Void* element_at(const BasicTensorView<Void>& tensor, std::int64_t index) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(tensor.data) + index * static_cast<std::int64_t>(size_of(tensor.dtype));
}

}  // namespace

void check_workspace(const Context& context, const Choice& choice) {
  const std::size_t needed = choice.kernel.workspace_bytes;
  const std::size_t given = context.workspace == nullptr ? 0 : context.workspace_bytes;
  if (given < needed) refuse("the workspace has {} bytes: the plan needs {}", given, needed);
  if (!is_aligned(context.workspace, kAlignment)) {
    refuse("the workspace is not aligned to {} bytes", kAlignment);
  }
}

void trace(const Request& request, const Plan& plan) {
  fmt::print(stderr, "switchglu: path={} tokens={} top_k={} dtype={} device={} kernel={} ({})\n",
             to_string(plan.path), request.tokens, request.top_k, to_string(request.dtype),
             to_string(request.device), plan.kernel, plan.reason);
}

Call chunk_at(std::int64_t first, const Arguments& arguments, const Signature& signature,
              const Choice& choice, const Context& context) {
  const auto& [x, indices, scores, y] = arguments;
  const std::int64_t first_pair = first * arguments.top_k();
  const std::int64_t tokens =
      std::min<std::int64_t>(choice.chunk_tokens, arguments.tokens() - first);
  return {.path = choice.path,
          .kernel = choice.kernel,
          .dtype = x.dtype,
          .x = element_at(x, (arguments.x_per_pair() ? first_pair : first) * signature.in_features),
          .x_per_pair = arguments.x_per_pair(),
          .routing = {.ids = element_at(indices, first_pair),
                      .scores = scores ? element_at(*scores, first_pair) : nullptr,
                      .wide_ids = size_of(indices.dtype) == 8,
                      .score_type = scores ? scores->dtype : DType::kFloat32,
                      .tokens = static_cast<int>(tokens),
                      .top_k = static_cast<int>(arguments.top_k()),
                      .experts = static_cast<int>(signature.experts)},
          .y = element_at(y, (scores ? first : first_pair) * signature.out_features),
          .workspace = context.workspace,
          .stream = context.stream};
}

}  // namespace switchglu
