target_sources(switchglu PRIVATE
  cuda/cost_model.cpp
  cuda/cuda_backend.cpp
  cuda/elementwise.cu
  cuda/forward.cpp
  cuda/instances/latency_bfloat16.cu
  cuda/instances/latency_float16.cu
  cuda/instances/latency_float32.cu
  cuda/instances/stream_bfloat16.cu
  cuda/instances/stream_float16.cu
  cuda/instances/stream_float32.cu
  cuda/layout.cpp
  cuda/pack.cu
  cuda/runtime.cpp
  cuda/sort.cu)
