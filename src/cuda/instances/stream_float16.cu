#include "cuda/stream_kernel.cuh"

namespace switchglu::cuda {

template Entry<Product> stream_entry<Float16>(const Format&);

}  // namespace switchglu::cuda
