#include "layer/experts.h"

#include <fmt/format.h>

#include "formats/activate.h"
#include "layer/execute.h"

namespace switchglu {

Experts::Experts(std::span<const PackedMatrix> matrices, const Activation& activation,
                 const LoadOptions& options)
    : weights_{matrices[0], matrices[1], matrices[2], activation},
      spec_(weights_.spec()),
      signature_{options.device, spec_.experts(), spec_.hidden(), spec_.hidden()},
      batch_invariant_(options.batch_invariant) {}

Experts Experts::over(std::span<const PackedMatrix> matrices) const {
  return {matrices, spec_.activation, {.device = device(), .batch_invariant = batch_invariant_}};
}

Plan Experts::plan(std::int64_t tokens, int top_k, DType dtype, const Options& options) const {
  return switchglu::plan(spec_, request(tokens, top_k, dtype, options));
}

void Experts::forward(const Arguments& arguments, const Context& context,
                      const Options& options) const {
  execute(weights_, spec_, signature_, batch_invariant_, arguments, context, options);
}

std::string Experts::describe() const {
  const auto [kind, alpha, limit] = spec_.activation;
  return fmt::format("gate {}; up {}; down {}; {}{}{}; on {}{}", to_string(spec_.gate),
                     to_string(spec_.up), to_string(spec_.down), to_string(kind),
                     has_alpha(kind) ? fmt::format(", alpha {}", alpha) : "",
                     has_limit(kind) ? fmt::format(", limit {}", limit) : "", to_string(device()),
                     batch_invariant_ ? ", batch invariant" : "");
}

std::string to_string(const MatrixSpec& spec) {
  return fmt::format("{} x {} x {} in {}{}", spec.experts, spec.rows, spec.columns,
                     to_string(spec.format), spec.has_bias ? " with a bias" : "");
}

}  // namespace switchglu
