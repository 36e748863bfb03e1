#include "bench/machine.h"

#include "ops/backend.h"

namespace switchglu::bench {

Machine& machine_for(Device device) {
  backend_for(device);  // refuses a device that is not there
#ifdef SWITCHGLU_WITH_CUDA
  if (device.kind == Device::Kind::kCuda) return cuda_machine(device.index);
#endif
  return cpu_machine();
}

}  // namespace switchglu::bench
