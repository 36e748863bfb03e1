#include "cuda/forward.h"

#include <utility>

#include "backend/linear.h"
#include "cuda/dense.h"
#include "cuda/operators.h"
#include "cuda/passes.h"
#include "cuda/tiling.h"
#include "cuda/workspace.h"

namespace switchglu::cuda {
namespace {

/// Launches a call's products in turn, after the sort if they need one.
class Products {
 public:
  Products(const Call& call, const Ledger& ledger, const Launcher& launch)
      : call_(call),
        kind_(static_cast<KernelKind>(call.kernel.id)),
        ledger_(ledger),
        launch_(launch) {}

  /// A product that is ready to launch.
  struct Planned {
    Product product;
    Format format;
    Grid grid;
  };

  /// `product` comes with its input and its epilogue.
  Planned plan(Product product, const PackedMatrix& first, const PackedMatrix& second) {
    product.layout = Layout(first.spec);
    product.matrices[0] = matrix_in(first.data, first.spec);
    product.matrices[1] = matrix_in(second.data, second.spec);
    product.routing = call_.routing;
    product.is_first = std::exchange(is_first_, false);
    const auto [tiling, grid] = tile(kind_, product, first.spec.format, call_.dtype, launch_.gpu);
    product.tiling = tiling;
    return {product, first.spec.format, grid};
  }
  Planned plan(const Product& product, const PackedMatrix& only) {
    return plan(product, only, only);
  }

  /// `second` reads what `first` writes. They share a launch where they can.
  void launch(const Planned& first, const Planned& second) {
    if (kind_ != KernelKind::kLatency && first.format == second.format) {
      launch_chain(first, {.products = {first.product, second.product}, .length = 2});
    } else {
      launch(first);
      launch(second);
    }
  }

  void launch(const Planned& planned) {
    if (kind_ != KernelKind::kLatency) {
      launch_chain(planned, {.products = {planned.product}});
      return;
    }
    visit_float(call_.dtype, [&]<class X>(X) {
      launch_(latency_entry<X>(planned.format), planned.grid, planned.product);
    });
  }

 private:
  void launch_chain(const Planned& first, Chain chain) {
    if (queues_ == 0) {
      launch_sort(launch_, {.routing = call_.routing,
                            .schedule = ledger_.schedule,
                            .job_tokens = job_tokens(kind_, call_.routing),
                            .zeros = ledger_.queues,
                            .zero_bytes = static_cast<int>(ledger_.zero_bytes)});
    }
    chain.schedule = ledger_.schedule;
    chain.next_tile = ledger_.queues + queues_++;
    chain.progress = ledger_.progress;
    visit_float(call_.dtype, [&]<class X>(X) {
      if (kind_ == KernelKind::kStream) {
        launch_(stream_entry<X>(first.format), first.grid, chain);
      } else if constexpr (kBuiltWithWgmma && sizeof(X) == 2) {
        launch_(prefill_entry<X>(first.format), first.grid, chain);
      }
    });
  }

  const Call& call_;
  KernelKind kind_;
  const Ledger& ledger_;
  Launcher launch_;
  bool is_first_ =
      call_.routing.ids.data != nullptr;  ///< without ids there is no routing to wait for
  int queues_ = 0;
};

Input callers_input(const Call& call, const MatrixSpec& spec) {
  return {.data = call.x,
          .pitch = static_cast<int>(spec.columns),
          .pairs_per_row = call.x_per_pair ? 1 : call.routing.top_k,
          .vectorized = is_aligned(call.x, 16) && spec.columns * size_of(call.dtype) % 16 == 0};
}

/// One call of a layer.
class GluCall {
 public:
  GluCall(const PackedGlu& weights, const Call& call, const Gpu& gpu)
      : weights_(weights),
        call_(call),
        kind_(static_cast<KernelKind>(call.kernel.id)),
        launch_{gpu, call.stream},
        workspace_(call.workspace, weights.spec(), problem_of(call), kind_),
        products_(call, workspace_.ledger, launch_),
        x_(callers_input(call, weights.gate.spec)),
        hidden_{.data = workspace_.hidden.data,
                .pitch = Layout(weights.gate.spec).padded_rows(),
                .is_hidden = true,
                .exponents = workspace_.hidden.exponents,
                .largest = workspace_.hidden.largest} {}

  void run_fused() {
    const auto gate_up = products_.plan({.x = x_,
                                         .epilogue = Epilogue::kActivate,
                                         .activation = weights_.activation,
                                         .hidden = workspace_.hidden},
                                        weights_.gate, weights_.up);
    const auto down = plan_down();
    products_.launch(gate_up, down);
    sum(down.product);
  }

  void run_unfused() {
    products_.launch(products_.plan(
        {.x = x_, .epilogue = Epilogue::kKeep, .floats = workspace_.gate}, weights_.gate));
    Input up_x = x_;
    if (call_.up_x != nullptr) up_x.data = call_.up_x;
    products_.launch(products_.plan(
        {.x = up_x, .epilogue = Epilogue::kKeep, .floats = workspace_.up}, weights_.up));
    launch_activate(launch_,
                    {weights_.activation, workspace_.gate, workspace_.up, workspace_.hidden,
                     call_.routing.pairs(), hidden_.pitch},
                    call_.dtype);
    const auto down = plan_down();
    products_.launch(down);
    sum(down.product);
  }

 private:
  [[nodiscard]] Epilogue down_epilogue() const {
    if (call_.routing.scores == nullptr) return Epilogue::kStore;
    if (kind_ == KernelKind::kPrefill) return Epilogue::kRound;
    const bool sums = kind_ == KernelKind::kLatency && call_.path == Path::kFused;
    return sums ? Epilogue::kSum : Epilogue::kWeigh;
  }

  Products::Planned plan_down() {
    return products_.plan({.x = hidden_,
                           .epilogue = down_epilogue(),
                           .hidden = workspace_.results,
                           .floats = static_cast<float*>(workspace_.results.data),
                           .y = call_.y},
                          weights_.down);
  }

  void sum(const Product& down) const {
    if (down.epilogue == Epilogue::kStore || down.epilogue == Epilogue::kSum) return;
    launch_sum(launch_,
               {.rows = workspace_.results,
                .row_type = workspace_.result_type,
                .tokens = call_.routing.tokens,
                .top_k = call_.routing.top_k,
                .columns = down.layout.rows,
                .pitch = down.layout.padded_rows(),
                .y = call_.y},
               call_.dtype);
  }

  static Problem problem_of(const Call& call) {
    return {.tokens = call.routing.tokens,
            .top_k = call.routing.top_k,
            .dtype = call.dtype,
            .path = call.path};
  }

  const PackedGlu& weights_;
  const Call& call_;
  KernelKind kind_;
  Launcher launch_;
  GluWorkspace workspace_;
  Products products_;
  Input x_, hidden_;
};

/// One projection, into the call's y.
void multiply(const PackedMatrix& weights, const Call& call, Epilogue epilogue, const Gpu& gpu) {
  Arena arena(call.workspace);
  const Ledger ledger(arena, call.routing.pairs());
  Products products(call, ledger, {gpu, call.stream});
  products.launch(products.plan({.x = callers_input(call, weights.spec),
                                 .epilogue = epilogue,
                                 .floats = static_cast<float*>(call.y),
                                 .y = call.y},
                                weights));
}

}  // namespace

void forward(const PackedGlu& weights, const Call& call, const Gpu& gpu) {
  GluCall glu(weights, call, gpu);
  if (call.path == Path::kFused) {
    glu.run_fused();
  } else {
    glu.run_unfused();
  }
}

void forward(const PackedMatrix& weights, const Call& call, const Gpu& gpu) {
  multiply(weights, call, Epilogue::kStore, gpu);
}

void launch(const Linear& linear, const Gpu& gpu) {
  const MatrixSpec& spec = linear.weights.spec;
  Call call = linear.call();
  if (suits_dense_kernel(linear)) {
    launch_dense(linear, callers_input(call, spec), gpu);
    return;
  }
  call.kernel = choose_kernel(linear.problem(), {&spec, 1}, gpu);
  multiply(linear.weights, call, linear.y_type == linear.dtype ? Epilogue::kStore : Epilogue::kKeep,
           gpu);
}

void prepare_forward(const Format& format, const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) {
    visit_float(dtype, [&]<class X>(X) {
      prepare(latency_entry<X>(format), gpu);
      for (const bool is_wide : {false, true}) prepare(dense_entry<X>(format, is_wide), gpu);
      prepare(stream_entry<X>(format), gpu);
      if constexpr (kBuiltWithWgmma && sizeof(X) == 2) {
        if (gpu.has_wgmma) prepare(prefill_entry<X>(format), gpu);
      }
    });
  }
  prepare_sort(gpu);
  prepare_elementwise(gpu);
  prepare_selection(gpu);
  prepare_rows(gpu);
}

}  // namespace switchglu::cuda
