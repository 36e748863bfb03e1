#include "cuda/stream_kernel.cuh"

namespace switchglu::cuda {

template Entry<Chain> stream_entry<BFloat16>(const Format&);

}  // namespace switchglu::cuda
