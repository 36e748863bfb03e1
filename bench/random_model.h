#pragma once

#include <string_view>

#include "formats/format.h"
#include "switchglu/model.h"

namespace switchglu::bench {

struct ModelFormats {
  Format experts;
  Format others;                   ///< attention, the embedding and the head
  DType dtype = DType::kBFloat16;  ///< of the routers and the norms
};

/// Returns a model of the size that the text of a config.json gives, with weights made from a seed.
///
/// Each layer has a router of its own. Its other weights have the first layer's values, but their
/// own memory. The embedding outweighs what the layers add, so that different tokens go to
/// unrelated experts; otherwise random layers make all tokens alike. An n-gram table has only
/// about ten thousand rows for each head.
Model random_model(std::string_view config, const ModelFormats& formats,
                   const ModelOptions& options);

}  // namespace switchglu::bench
