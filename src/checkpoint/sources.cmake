target_sources(switchglu PRIVATE
  checkpoint/checkpoint.cpp
  checkpoint/config.cpp
  checkpoint/finite.cpp
  checkpoint/import.cpp
  checkpoint/import_block.cpp
  checkpoint/joint.cpp
  checkpoint/json.cpp
  checkpoint/mapped_file.cpp
  checkpoint/mlx.cpp
  checkpoint/mlx_format.cpp
  checkpoint/names.cpp
  checkpoint/routing_rules.cpp
  checkpoint/safetensors.cpp)
target_link_libraries(switchglu PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
