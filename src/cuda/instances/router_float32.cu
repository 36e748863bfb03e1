#include "cuda/router_kernel.cuh"

namespace switchglu::cuda {

template Entry<RouterProduct> router_entry<float>(const Format&);

}  // namespace switchglu::cuda
