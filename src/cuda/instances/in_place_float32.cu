#include "cuda/in_place_kernel.cuh"

namespace switchglu::cuda {

template Entry<InPlaceProduct> in_place_entry<float>(const Format&, bool);

}  // namespace switchglu::cuda
