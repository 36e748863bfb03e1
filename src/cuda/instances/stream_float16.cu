#include "cuda/stream_kernel.cuh"

namespace switchglu::cuda {

template Entry<Chain> stream_entry<Float16>(const Format&);

}  // namespace switchglu::cuda
