#include "cuda/latency_kernel.cuh"

namespace switchglu::cuda {

template Entry<Product> latency_entry<float>(const Format&);

}  // namespace switchglu::cuda
