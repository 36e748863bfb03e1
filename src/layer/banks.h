#pragma once

// A call of a layer whose experts may differ in format. Each bank of like experts runs as a layer
// of its own, on ids that a table maps to its numbering, and their results are added in float32.
// A layer of one bank needs none of that, and goes straight to `execute`.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "formats/stored_layer.h"
#include "layer/arguments.h"
#include "layer/planner.h"

namespace switchglu {

/// [banks, experts]: each expert's index in each bank, or `kNowhere`. Empty for one bank.
std::vector<std::int32_t> bank_maps(const StoredGlu& layer);

/// The largest bank's plan, with a workspace for the whole call.
Plan plan_banks(std::span<const GluSpec> banks, const Request& request);
std::size_t banks_workspace_bytes(std::span<const GluSpec> banks, const Request& request);

/// Packed banks, which somebody else owns.
struct Banks {
  std::vector<PackedGlu> weights;
  std::vector<GluSpec> specs;
  const std::int32_t* maps = nullptr;  ///< `bank_maps` on the device
};

void execute_banks(const Banks& banks, const Signature& signature, bool batch_invariant,
                   const Arguments& arguments, const Context& context, const Options& options);

}  // namespace switchglu
