#pragma once

#include <memory>

#include "backend/stream.h"

namespace switchglu::cuda {

/// It records work as a CUDA graph.
std::unique_ptr<Stream> make_stream(int device);

}  // namespace switchglu::cuda
