#include "cuda/forward.h"

#include <utility>

#include "cuda/passes.h"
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
        launch_(launch) {
    if (kind_ == KernelKind::kLatency) return;
    launch_sort(launch, {call.routing, ledger.schedule, job_tokens(kind_, call.routing),
                         ledger.counters, kind_ == KernelKind::kStream ? ledger.counter_count : 0});
  }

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
    product.routing_ready = std::exchange(routing_ready_, true);
    product.schedule = ledger_.schedule;
    const auto [tiling, grid] = tile(kind_, product, call_.dtype, launch_.gpu);
    product.tiling = tiling;
    return {product, first.spec.format, grid};
  }
  Planned plan(const Product& product, const PackedMatrix& only) {
    return plan(product, only, only);
  }

  void launch(const Planned& planned) {
    visit_float(call_.dtype, [&]<class X>(X) {
      if (kind_ == KernelKind::kLatency) {
        launch_(latency_entry<X>(planned.format), planned.grid, planned.product);
      } else if (kind_ == KernelKind::kStream) {
        launch_chain(planned, nullptr);
      } else if constexpr (kBuiltWithWgmma && sizeof(X) == 2) {
        launch_(prefill_entry<X>(planned.format), planned.grid, planned.product);
      }
    });
  }

  /// With the stream kernel.
  void launch_chain(const Planned& first, const Planned* second) {
    const Chain chain{.products = {first.product, second != nullptr ? second->product : Product{}},
                      .length = second != nullptr ? 2 : 1,
                      .next_tile = ledger_.counters + queues_++,
                      .progress = ledger_.progress,
                      .arrivals = ledger_.arrivals};
    visit_float(call_.dtype,
                [&]<class X>(X) { launch_(stream_entry<X>(first.format), first.grid, chain); });
  }

 private:
  const Call& call_;
  KernelKind kind_;
  const Ledger& ledger_;
  Launcher launch_;
  bool routing_ready_ = false;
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
                .sorted = kind_ == KernelKind::kPrefill,
                .exponents = workspace_.hidden.exponents} {}

  void run_fused() {
    const auto gate_up = products_.plan({.x = x_,
                                         .epilogue = Epilogue::kActivate,
                                         .activation = weights_.activation,
                                         .hidden = workspace_.hidden},
                                        weights_.gate, weights_.up);
    const auto down = plan_down();
    if (kind_ == KernelKind::kStream && gate_up.format == down.format) {
      products_.launch_chain(gate_up, &down);
      return;
    }
    products_.launch(gate_up);
    if (kind_ == KernelKind::kPrefill) align_exponents();
    run_down(down);
  }

  void run_unfused() {
    products_.launch(products_.plan(
        {.x = x_, .epilogue = Epilogue::kKeep, .floats = workspace_.gate}, weights_.gate));
    products_.launch(products_.plan({.x = x_, .epilogue = Epilogue::kKeep, .floats = workspace_.up},
                                    weights_.up));
    const std::int64_t couples = std::int64_t{call_.routing.pairs()} * hidden_.pitch / 2;
    launch_activate(
        launch_, {weights_.activation, workspace_.gate, workspace_.up, workspace_.hidden, couples},
        call_.dtype);
    if (kind_ != KernelKind::kLatency) align_exponents();
    run_down(plan_down());
  }

 private:
  [[nodiscard]] Epilogue down_epilogue() const {
    if (call_.routing.scores == nullptr) return Epilogue::kStore;
    if (kind_ == KernelKind::kPrefill) return Epilogue::kRound;
    return call_.path == Path::kFused ? Epilogue::kSum : Epilogue::kKeep;
  }

  Products::Planned plan_down() {
    return products_.plan({.x = hidden_,
                           .epilogue = down_epilogue(),
                           .hidden = workspace_.results,
                           .floats = static_cast<float*>(workspace_.results.data),
                           .y = call_.y},
                          weights_.down);
  }

  void align_exponents() const {
    if (call_.dtype != DType::kFloat16) return;
    launch_align(launch_, {workspace_.hidden, call_.routing.pairs(), hidden_.pitch});
  }

  void run_down(const Products::Planned& down) {
    products_.launch(down);
    const Epilogue epilogue = down.product.epilogue;
    if (epilogue == Epilogue::kStore || epilogue == Epilogue::kSum) return;
    const Layout& layout = down.product.layout;
    launch_sum(launch_,
               {.routing = call_.routing,
                .rows = workspace_.results,
                .row_type = workspace_.result_type,
                .places = hidden_.sorted ? workspace_.ledger.schedule.places : nullptr,
                .columns = layout.rows,
                .padded_columns = layout.padded_rows(),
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
  Arena arena(call.workspace);
  const Ledger ledger(arena, call.routing.pairs(), 0);
  Products products(call, ledger, {gpu, call.stream});
  products.launch(products.plan(
      {.x = callers_input(call, weights.spec), .epilogue = Epilogue::kStore, .y = call.y},
      weights));
}

void prepare_forward(const Format& format, const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) {
    visit_float(dtype, [&]<class X>(X) {
      prepare(latency_entry<X>(format), gpu);
      prepare(stream_entry<X>(format), gpu);
      if constexpr (kBuiltWithWgmma && sizeof(X) == 2) {
        const Entry<Product> prefill = prefill_entry<X>(format);
        if (gpu.has_wgmma && prefill != nullptr) prepare(prefill, gpu);
      }
    });
  }
  prepare_sort(gpu);
  prepare_elementwise(gpu);
}

}  // namespace switchglu::cuda
