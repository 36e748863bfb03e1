#pragma once

#include <string_view>

#include "formats/format.h"

namespace switchglu {

/// The format that `mode` names. A zero `bits` or `group_size` means the usual one (4 and 64 where
/// there is a choice). Scales or unquantized weights are of `dtype` if the mode allows it.
Format make_format(std::string_view mode, int bits, int group_size, DType dtype);

}  // namespace switchglu
