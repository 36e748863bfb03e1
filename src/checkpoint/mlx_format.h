#pragma once

// Works out a module's format from its tensors' types and shapes. It knows formats only through
// `codecs()`.

#include <cstdint>
#include <string>

#include "checkpoint/config.h"
#include "checkpoint/module.h"
#include "formats/format.h"

namespace switchglu::mlx {

/// The number of inputs that another tensor says a module has.
struct Columns {
  std::int64_t count = 0;
  std::string origin;  ///< for messages, such as "the rows of down_proj.weight"
};

/// For a module on its own, whose shapes give only the product of its bits and its group size.
Columns solve_columns(const Module& module, const DeclaredFormat& declared);

/// The one format in which the module has `columns` inputs. The shapes overrule declared bits.
Format solve_format(const Module& module, const DeclaredFormat& declared, const Columns& columns);

}  // namespace switchglu::mlx
