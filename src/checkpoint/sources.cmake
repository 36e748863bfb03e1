target_sources(switchglu PRIVATE
  checkpoint/checkpoint.cpp
  checkpoint/config.cpp
  checkpoint/export.cpp
  checkpoint/fault_guard.cpp
  checkpoint/finite.cpp
  checkpoint/import.cpp
  checkpoint/import_block.cpp
  checkpoint/importers/awq.cpp
  checkpoint/importers/fp8.cpp
  checkpoint/importers/gptq.cpp
  checkpoint/importers/importers.cpp
  checkpoint/importers/joint.cpp
  checkpoint/importers/nvfp4.cpp
  checkpoint/importers/pack_quantized.cpp
  checkpoint/importers/source.cpp
  checkpoint/importers/zero_points.cpp
  checkpoint/json.cpp
  checkpoint/mapped_file.cpp
  checkpoint/mlx_format.cpp
  checkpoint/names.cpp
  checkpoint/plain.cpp
  checkpoint/projection.cpp
  checkpoint/routing_rules.cpp
  checkpoint/safetensors.cpp
  checkpoint/scheme.cpp)
target_link_libraries(switchglu PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
