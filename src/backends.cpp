// The one file that knows every back end.

#include "core/refuse.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace switchglu {

const Backend& backend_for(Device device) {
  if (device.kind == Device::Kind::kCpu) return cpu::backend();
#ifdef SWITCHGLU_WITH_CUDA
  return cuda::backend(device.index);
#else
  refuse("device {} is not available: switchglu was built without CUDA", to_string(device));
#endif
}

int cuda_device_count() {
#ifdef SWITCHGLU_WITH_CUDA
  return cuda::device_count();
#else
  return 0;
#endif
}

std::shared_ptr<void> allocate(Device device, std::size_t bytes) {
  return backend_for(device).allocate(bytes);
}

std::shared_ptr<void> allocate_temporary(Device device, std::size_t bytes) {
  return backend_for(device).allocate_temporary(bytes);
}

}  // namespace switchglu
