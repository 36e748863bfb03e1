#pragma once

// One function for each way of storing a module. A module's own tensors tell which, since a
// checkpoint may mix them and leaves some modules unquantized.

#include <array>
#include <string_view>

#include "checkpoint/config.h"
#include "checkpoint/importers/source.h"
#include "checkpoint/names.h"

namespace switchglu::importers {

/// Whether a tensor's name shows that its module is quantized.
bool marks_quantized(const Weights& weights, std::string_view tensor);

/// Through the importer that the module's tensors call for.
Module import_module(const Source& source);

/// Gate, up and down, each a stack, from a layer that has gate and up in one tensor.
std::array<Module, 3> from_joint(const Weights& weights, const JointNames& names,
                                 const Config& config);

Module from_gptq(const Source& source);
Module from_awq(const Source& source);
Module from_pack_quantized(const Source& source);
Module from_int8(const Source& source);
Module from_mxfp4(const Source& source);
Module from_nvfp4(const Source& source);
Module from_fp8(const Source& source);

}  // namespace switchglu::importers
