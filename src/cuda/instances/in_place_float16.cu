#include "cuda/in_place_kernel.cuh"

namespace switchglu::cuda {

template Entry<InPlaceProduct> in_place_entry<Float16>(const Format&, bool);

}  // namespace switchglu::cuda
