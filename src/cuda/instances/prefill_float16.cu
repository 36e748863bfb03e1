#include "cuda/prefill_kernel.cuh"

namespace switchglu::cuda {

template Entry<Chain> prefill_entry<Float16>(const Format&);

}  // namespace switchglu::cuda
