target_sources(switchglu PRIVATE
  core/device.cpp
  core/tensor.cpp
  formats/activation.cpp
  formats/format.cpp
  formats/make_format.cpp
  formats/quantizer.cpp
  formats/reference.cpp
  formats/synthetic.cpp
  layer/arguments.cpp
  layer/backends.cpp
  layer/execute.cpp
  layer/gated.cpp
  layer/operands.cpp
  layer/options.cpp
  layer/packing.cpp
  layer/planner.cpp
  layer/quantize.cpp
  layer/switch_glu.cpp
  layer/switch_linear.cpp)

include(checkpoint/sources.cmake)
include(cpu/sources.cmake)
if(SWITCHGLU_WITH_CUDA)
  include(cuda/sources.cmake)
endif()
