#include "cuda/dense_kernel.cuh"

namespace switchglu::cuda {

template Entry<DenseProduct> dense_entry<BFloat16>(const Format&, bool);

}  // namespace switchglu::cuda
