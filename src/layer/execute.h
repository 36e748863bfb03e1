#pragma once

// The course of a call, which both layers share: check, plan, trace, and run chunk by chunk.

#include <cstdint>

#include "layer/act_order.h"
#include "layer/arguments.h"
#include "layer/backends.h"
#include "layer/operands.h"
#include "layer/planner.h"

namespace switchglu {

/// Prints SWITCHGLU_TRACE's line.
void trace(const Request& request, const Plan& plan);

/// The part of a call that starts at token `first`.
Call chunk_at(std::int64_t first, const Arguments& arguments, const Signature& signature,
              const Choice& choice, const Context& context);

template <class Packed, class Spec>
void execute(const Packed& weights, const Spec& spec, const Signature& signature,
             bool batch_invariant, const Arguments& arguments, const Context& context,
             const Options& options) {
  check_arguments(arguments, signature);
  const Request request{arguments.tokens(), arguments.top_k(), arguments.x.dtype,
                        signature.device,   batch_invariant,   options};
  const Choice choice = choose(spec, request);
  if (request.tokens > 0) check_workspace(context, choice.kernel.workspace_bytes);
  if (options.trace) trace(request, plan(spec, request));
  const Backend& backend = backend_for(signature.device);
  for (std::int64_t first = 0; first < request.tokens; first += choice.chunk_tokens) {
    const Call call = chunk_at(first, arguments, signature, choice, context);
    backend.run(weights, with_gathered_input(backend, weights, call));
  }
}

}  // namespace switchglu
