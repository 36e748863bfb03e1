#include "cuda/router_kernel.cuh"

namespace switchglu::cuda {

template Entry<RouterProduct> router_entry<Float16>(const Format&);

}  // namespace switchglu::cuda
