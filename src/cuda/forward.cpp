#include "cuda/forward.h"

#include <utility>

#include "core/arena.h"
#include "cuda/cost_model.h"
#include "cuda/passes.h"

namespace switchglu::cuda {
namespace {

Schedule take_schedule(Arena& arena, std::int64_t pairs) {
  return {arena.take<Job>(pairs), arena.take<int>(pairs)};
}

struct GluWorkspace {
  GluWorkspace(void* buffer, const GluSpec& spec, Path path, int tokens, int top_k, DType dtype) {
    const std::int64_t pairs = std::int64_t{tokens} * top_k;
    const std::int64_t values = pairs * Layout(spec.gate).padded_rows();
    const Layout down(spec.down);
    Arena arena(buffer);
    schedule = take_schedule(arena, pairs);
    hidden.data = arena.take<std::byte>(values * static_cast<std::int64_t>(size_of(dtype)));
    hidden.exponents = arena.take<std::uint8_t>(values / kStripRows);
    rows = arena.take<float>(pairs * down.padded_rows());
    if (path == Path::kFused) {
      arrival_count = tokens * stream_columns(down);
      arrivals = arena.take<int>(arrival_count);
    } else {
      gate = arena.take<float>(values);
      up = arena.take<float>(values);
    }
    bytes = arena.used();
  }

  Schedule schedule;
  Hidden hidden;
  float* rows = nullptr;  ///< each pair's result, before the sum
  int* arrivals = nullptr;
  int arrival_count = 0;
  float* gate = nullptr;
  float* up = nullptr;
  std::size_t bytes = 0;
};

Entry<Product> product_entry(KernelKind kind, const Format& format, DType dtype) {
  return visit_float(dtype, [&]<class X>(X) {
    return kind == KernelKind::kLatency ? latency_entry<X>(format) : stream_entry<X>(format);
  });
}

/// Launches a call's products in turn, after the sort if they need one.
class Products {
 public:
  Products(const Call& call, const Schedule& schedule, const Launcher& launch)
      : call_(call), kind_(static_cast<KernelKind>(call.kernel.id)), launch_(launch) {
    const Routing& routing = call.routing;
    if (kind_ == KernelKind::kStream && routing.pairs() > kStreamScanPairs) {
      schedule_ = schedule;
      launch_sort(launch, {routing, schedule, job_tokens(routing), job_slots(routing)});
    }
  }

  /// `product` comes with its input and its epilogue.
  void launch(Product product, const PackedMatrix& first, const PackedMatrix& second) {
    product.layout = Layout(first.spec);
    product.matrices[0] = matrix_in(first.data, first.spec);
    product.matrices[1] = matrix_in(second.data, second.spec);
    product.routing = call_.routing;
    product.routing_ready = std::exchange(routing_ready_, true);
    product.schedule = schedule_;
    const auto [tiling, grid] = tile(kind_, product, call_.dtype, launch_.gpu);
    product.tiling = tiling;
    launch_(product_entry(kind_, first.spec.format, call_.dtype), grid, product);
  }
  void launch(const Product& product, const PackedMatrix& only) { launch(product, only, only); }

 private:
  const Call& call_;
  KernelKind kind_;
  Launcher launch_;
  Schedule schedule_;
  bool routing_ready_ = false;
};

Input callers_input(const Call& call, const MatrixSpec& spec) {
  return {.data = call.x,
          .pitch = static_cast<int>(spec.columns),
          .pairs_per_row = call.x_per_pair ? 1 : call.routing.top_k,
          .vectorized = is_aligned(call.x, 16) && spec.columns * size_of(call.dtype) % 16 == 0};
}

}  // namespace

std::size_t workspace_bytes(const GluSpec& spec, const Problem& problem) {
  return GluWorkspace(nullptr, spec, problem.path, problem.tokens, problem.top_k, problem.dtype)
      .bytes;
}

std::size_t workspace_bytes(const MatrixSpec& /*spec*/, const Problem& problem) {
  Arena arena;
  take_schedule(arena, std::int64_t{problem.tokens} * problem.top_k);
  return arena.used();
}

void forward(const PackedGlu& weights, const Call& call, const Gpu& gpu) {
  const auto& [gate, up, down, activation] = weights;
  const Routing& routing = call.routing;
  const Launcher launch{gpu, call.stream};
  const GluWorkspace workspace(call.workspace, weights.spec(), call.path, routing.tokens,
                               routing.top_k, call.dtype);
  const Input x = callers_input(call, gate.spec);
  const Input hidden{.data = workspace.hidden.data,
                     .pitch = Layout(gate.spec).padded_rows(),
                     .exponents = workspace.hidden.exponents};
  Products products(call, workspace.schedule, launch);

  if (call.path == Path::kFused) {
    products.launch({.x = x,
                     .epilogue = Epilogue::kActivate,
                     .activation = activation,
                     .hidden = workspace.hidden,
                     .arrivals = workspace.arrivals,
                     .arrival_count = workspace.arrival_count},
                    gate, up);
  } else {
    products.launch({.x = x, .epilogue = Epilogue::kKeep, .floats = workspace.gate}, gate);
    products.launch({.x = x, .epilogue = Epilogue::kKeep, .floats = workspace.up}, up);
    const std::int64_t couples = std::int64_t{routing.pairs()} * hidden.pitch / 2;
    launch_activate(launch, {activation, workspace.gate, workspace.up, workspace.hidden, couples},
                    call.dtype);
  }

  if (routing.scores == nullptr) {
    products.launch({.x = hidden, .epilogue = Epilogue::kStore, .y = call.y}, down);
  } else if (call.path == Path::kFused) {
    products.launch({.x = hidden,
                     .epilogue = Epilogue::kSum,
                     .floats = workspace.rows,
                     .y = call.y,
                     .arrivals = workspace.arrivals},
                    down);
  } else {
    products.launch({.x = hidden, .epilogue = Epilogue::kKeep, .floats = workspace.rows}, down);
    const Layout layout(down.spec);
    launch_sum(launch, {routing, workspace.rows, layout.rows, layout.padded_rows(), call.y},
               call.dtype);
  }
}

void forward(const PackedMatrix& weights, const Call& call, const Gpu& gpu) {
  Arena arena(call.workspace);
  Products products(call, take_schedule(arena, call.routing.pairs()), {gpu, call.stream});
  products.launch(
      {.x = callers_input(call, weights.spec), .epilogue = Epilogue::kStore, .y = call.y}, weights);
}

void prepare_forward(const Format& format, const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) {
    prepare(product_entry(KernelKind::kLatency, format, dtype), gpu);
    prepare(product_entry(KernelKind::kStream, format, dtype), gpu);
  }
  prepare_sort(gpu);
  prepare_elementwise(gpu);
}

}  // namespace switchglu::cuda
