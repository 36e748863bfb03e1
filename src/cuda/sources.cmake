target_sources(switchglu PRIVATE
  cuda/attention.cu
  cuda/cost_model.cpp
  cuda/cuda_backend.cpp
  cuda/cuda_stream.cpp
  cuda/dense.cpp
  cuda/drawing.cu
  cuda/elementwise.cu
  cuda/forward.cpp
  cuda/gating.cu
  cuda/in_place.cpp
  cuda/instances/in_place_bfloat16.cu
  cuda/instances/in_place_float16.cu
  cuda/instances/in_place_float32.cu
  cuda/instances/latency_bfloat16.cu
  cuda/instances/latency_float16.cu
  cuda/instances/latency_float32.cu
  cuda/instances/dense_bfloat16.cu
  cuda/instances/dense_float16.cu
  cuda/instances/dense_float32.cu
  cuda/instances/stream_bfloat16.cu
  cuda/instances/stream_float16.cu
  cuda/instances/stream_float32.cu
  cuda/layout.cpp
  cuda/ordering.cu
  cuda/pack.cu
  cuda/penalties.cu
  cuda/quantizing.cu
  cuda/residual.cu
  cuda/rotation.cu
  cuda/rows.cu
  cuda/runtime.cpp
  cuda/selection.cu
  cuda/sort.cu
  cuda/tiling.cpp
  cuda/unpack.cu
  cuda/workspace.cpp)
set_source_files_properties(cuda/quantizing.cu TARGET_DIRECTORY switchglu
  PROPERTIES COMPILE_OPTIONS --fmad=false)  # see formats/quantizer.h

# Warpgroup MMAs exist only in sm_90a, whose code runs on nothing else.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "90|native|all")
  add_library(switchglu_wgmma OBJECT
    cuda/instances/prefill_bfloat16.cu
    cuda/instances/prefill_float16.cu)
  set_target_properties(switchglu_wgmma PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_include_directories(switchglu_wgmma PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(switchglu_wgmma PRIVATE switchglu_internal)
  target_sources(switchglu PRIVATE $<TARGET_OBJECTS:switchglu_wgmma>)
  target_compile_definitions(switchglu PRIVATE SWITCHGLU_WITH_WGMMA)
endif()
