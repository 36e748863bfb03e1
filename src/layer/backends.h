#pragma once

#include "backend/backend.h"
#include "switchglu/device.h"

namespace switchglu {

/// Refuses a device that this build or this machine lacks.
const Backend& backend_for(Device device);

}  // namespace switchglu
