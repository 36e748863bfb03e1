target_sources(switchglu PRIVATE
  model/architecture.cpp
  model/batcher.cpp
  model/decoder.cpp
  model/generation_config.cpp
  model/model.cpp
  model/network.cpp
  model/pass.cpp
  model/profiler.cpp
  model/quantization_policy.cpp
  model/quantizing.cpp
  model/reader.cpp
  model/rope.cpp
  model/sampling.cpp
  model/step.cpp)
