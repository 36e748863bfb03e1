#include "layer/banks.h"

#include <fmt/format.h>

#include <algorithm>

#include "backend/rows.h"
#include "core/arena.h"
#include "layer/execute.h"

namespace switchglu {
namespace {

/// How a call of several banks divides its workspace, for a chunk of tokens at a time.
struct Workspace {
  /// With a null buffer it only finds the size.
  Workspace(void* buffer, std::span<const GluSpec> banks, Request request) {
    constexpr std::int64_t kMaxRowElements = std::int64_t{1} << 24;
    const std::int64_t hidden = banks.front().hidden();
    const std::int64_t top_k = std::clamp<std::int64_t>(request.top_k, 1, kMaxTopK);
    chunk_tokens = std::min(request.tokens, kMaxRowElements / (top_k * hidden));
    request.tokens = chunk_tokens;
    for (const GluSpec& bank : banks) {
      bank_bytes = std::max(bank_bytes, choose(bank, request).kernel.workspace_bytes);
    }
    Arena arena(buffer);
    ids = arena.take<std::int32_t>(chunk_tokens * top_k);
    rows = arena.take<std::byte>(chunk_tokens * top_k * hidden *
                                 static_cast<std::int64_t>(size_of(request.dtype)));
    sums = arena.take<float>(chunk_tokens * hidden);
    for_bank = arena.take<std::byte>(static_cast<std::int64_t>(bank_bytes));
    bytes = arena.used();
  }

  std::int64_t chunk_tokens;
  std::int32_t* ids;  ///< in one bank's numbering
  void* rows;         ///< the result of each bank but the first
  float* sums;        ///< of the banks so far
  void* for_bank;
  std::size_t bank_bytes = 0;
  std::size_t bytes;
};

/// `count` tokens of a tensor from `first` on, where a token has the last `rank` dimensions.
template <class Void>
BasicTensorView<Void> tokens_of(const BasicTensorView<Void>& tensor, int rank, std::int64_t first,
                                std::int64_t count) {
  Shape shape{count};
  for (int axis = -rank; axis < 0; ++axis) shape.push_back(tensor.shape[axis]);
  return {element_at(tensor, shape.elements() / count * first), tensor.dtype, shape, tensor.device};
}

}  // namespace

std::vector<std::int32_t> bank_maps(const StoredGlu& layer) {
  if (layer.banks.size() == 1) return {};
  const std::int64_t experts = layer.experts();
  std::vector<std::int32_t> maps(layer.banks.size() * experts, kNowhere);
  for (std::size_t bank = 0; bank < layer.banks.size(); ++bank) {
    for (int index = 0; const std::int32_t id : layer.banks[bank].ids) {
      maps[bank * experts + id] = index++;
    }
  }
  return maps;
}

std::size_t banks_workspace_bytes(std::span<const GluSpec> banks, const Request& request) {
  return banks.size() == 1 ? choose(banks.front(), request).kernel.workspace_bytes
                           : Workspace(nullptr, banks, request).bytes;
}

Plan plan_banks(std::span<const GluSpec> banks, const Request& request) {
  Plan largest = plan(banks.front(), request);
  if (banks.size() == 1) return largest;
  largest.workspace_bytes = banks_workspace_bytes(banks, request);
  largest.reason += fmt::format("; the experts have {} formats, which run in turn", banks.size());
  return largest;
}

void execute_banks(const Banks& banks, const Signature& signature, bool batch_invariant,
                   const Arguments& arguments, const Context& context, const Options& options) {
  if (banks.specs.size() == 1) {
    execute(banks.weights[0], banks.specs[0], signature, batch_invariant, arguments, context,
            options);
    return;
  }
  check_arguments(arguments, signature);
  const auto& [x, indices, scores, y] = arguments;
  const std::int64_t tokens = arguments.tokens();
  const Workspace workspace(
      context.workspace, banks.specs,
      {tokens, arguments.top_k(), x.dtype, signature.device, batch_invariant, options});
  if (tokens > 0) check_workspace(context, workspace.bytes);
  const Backend& backend = backend_for(signature.device);

  for (std::int64_t first = 0; first < tokens; first += workspace.chunk_tokens) {
    const std::int64_t count = std::min(workspace.chunk_tokens, tokens - first);
    const TensorView ids = tokens_of(indices, 1, first, count);
    const MutableTensorView out = tokens_of(y, scores ? 1 : 2, first, count);
    Arguments chunk{tokens_of(x, 1, first, count),
                    {workspace.ids, DType::kInt32, ids.shape, ids.device},
                    scores ? std::optional(tokens_of(*scores, 1, first, count)) : std::nullopt,
                    out};
    TensorElements<void> sum{out.data, out.dtype};
    for (std::size_t bank = 0; bank < banks.specs.size(); ++bank) {
      backend.run(IdMapping{ids.shape.elements(), ids_of("indices", ids),
                            banks.maps + bank * signature.experts,
                            static_cast<int>(signature.experts), workspace.ids, context.stream});
      Signature own = signature;
      own.experts = banks.specs[bank].experts();
      chunk.y.data = bank == 0 ? out.data : workspace.rows;
      execute(banks.weights[bank], banks.specs[bank], own, batch_invariant, chunk,
              {workspace.for_bank, workspace.bank_bytes, context.stream}, options);
      if (bank == 0) continue;

      // Without scores only one bank writes a row that is not zero, so adding in y is exact.
      const TensorElements<const void> so_far{sum.data, sum.dtype};
      const bool ends_in_y = !scores || bank + 1 == banks.specs.size();
      sum = ends_in_y ? TensorElements<void>{out.data, out.dtype}
                      : TensorElements<void>{workspace.sums};
      backend.run(
          Adding{out.shape.elements(), so_far, {workspace.rows, out.dtype}, sum, context.stream});
    }
  }
}

}  // namespace switchglu
