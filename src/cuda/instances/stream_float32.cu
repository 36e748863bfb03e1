#include "cuda/stream_kernel.cuh"

namespace switchglu::cuda {

template Entry<Chain> stream_entry<float>(const Format&);

}  // namespace switchglu::cuda
