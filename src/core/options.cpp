#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "core/context.h"
#include "core/parse.h"
#include "core/refuse.h"
#include "switchglu/plan.h"

namespace switchglu {
namespace {

/// An empty variable counts as unset.
std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// One pass over the environment, where each variable would take one of its own.
bool has_variables() {
  constexpr std::string_view kPrefix = "SWITCHGLU_";
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (**entry == kPrefix[0] && std::strncmp(*entry, kPrefix.data(), kPrefix.size()) == 0)
      return true;
  }
  return false;
}

std::optional<bool> read_switch(const char* name) {
  const std::string_view text = variable(name);
  if (text.empty()) return std::nullopt;
  if (text != "0" && text != "1") refuse("{} is '{}': expected 0 or 1", name, text);
  return text == "1";
}

std::optional<std::int64_t> read_count(const char* name) {
  const std::string_view text = variable(name);
  if (text.empty()) return std::nullopt;
  const auto count = parse_number<std::int64_t>(text);
  if (!count || *count < 0) refuse("{} is '{}': expected a whole number, 0 or more", name, text);
  return count;
}

std::optional<Isa> read_isa(const char* name) {
  const std::string_view text = variable(name);
  if (text.empty()) return std::nullopt;
  for (const Isa isa : {Isa::kPortable, Isa::kNeon, Isa::kAvx2, Isa::kAvx512, Isa::kAmx}) {
    if (text == to_string(isa)) return isa;
  }
  refuse("{} is '{}': expected portable, neon, avx2, avx512 or amx", name, text);
}

}  // namespace

Options Options::from_environment() {
  if (!has_variables()) return {};
  return {.fused = read_switch("SWITCHGLU_FUSED").value_or(true),
          .fused_max_dff = read_count("SWITCHGLU_FUSED_MAX_DFF"),
          .max_isa = read_isa("SWITCHGLU_ISA"),
          .trace = read_switch("SWITCHGLU_TRACE").value_or(false),
          .profile = read_switch("SWITCHGLU_PROFILE").value_or(false),
          .wgmma = read_switch("SWITCHGLU_WGMMA").value_or(true),
          .draft_cost = read_count("SWITCHGLU_DRAFT_COST"),
          .mtp = read_switch("SWITCHGLU_MTP").value_or(true),
          .runs_ahead = read_switch("SWITCHGLU_RUN_AHEAD"),
          .persistent = read_switch("SWITCHGLU_PERSISTENT").value_or(true),
          .expert_cache = read_count("SWITCHGLU_EXPERT_CACHE"),
          .fetch_cost = read_count("SWITCHGLU_FETCH_COST")};
}

bool asks_for_8_bits(std::optional<int> act_bits) {
  if (act_bits && *act_bits != 8) refuse("act_bits is {}: expected 8, or none", *act_bits);
  return act_bits.has_value();
}

std::string_view to_string(Path path) { return path == Path::kFused ? "fused" : "gather_qmm"; }

std::string_view to_string(Isa isa) {
  switch (isa) {
    case Isa::kPortable: return "portable";
    case Isa::kNeon: return "neon";
    case Isa::kAvx2: return "avx2";
    case Isa::kAvx512: return "avx512";
    case Isa::kAmx: return "amx";
  }
  return "unknown";
}

}  // namespace switchglu
