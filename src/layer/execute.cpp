#include "layer/execute.h"

#include <algorithm>
#include <cstdio>

#include "core/refuse.h"

namespace switchglu {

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
          .routing = {.ids = {element_at(indices, first_pair), size_of(indices.dtype) == 8},
                      .scores = scores ? element_at(*scores, first_pair) : nullptr,
                      .score_type = scores ? scores->dtype : DType::kFloat32,
                      .tokens = static_cast<int>(tokens),
                      .top_k = static_cast<int>(arguments.top_k()),
                      .experts = static_cast<int>(signature.experts)},
          .y = element_at(y, (scores ? first : first_pair) * signature.out_features),
          .workspace = context.workspace,
          .stream = context.stream};
}

}  // namespace switchglu
