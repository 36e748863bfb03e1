#include "cuda/latency_kernel.cuh"

namespace switchglu::cuda {

template Entry<Product> latency_entry<BFloat16>(const Format&);

}  // namespace switchglu::cuda
