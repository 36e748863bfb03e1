target_sources(switchglu PRIVATE
  core/device.cpp
  core/json.cpp
  core/options.cpp
  core/system.cpp
  core/tensor.cpp
  formats/format.cpp
  formats/host_layout.cpp
  formats/stored_layer.cpp
  ops/activation.cpp
  ops/gather_qmm.cpp
  ops/gather_sort.cpp
  ops/operands.cpp
  ops/quantize.cpp
  ops/rearrange.cpp
  ops/scale_range.cpp
  ops/top_k.cpp
  families/mixers.cpp
  families/model_config.cpp
  families/model_spec.cpp
  families/rope.cpp
  families/tensors.cpp
  checkpoint/checkpoint.cpp
  checkpoint/config.cpp
  checkpoint/declared_layer.cpp
  checkpoint/export.cpp
  checkpoint/fault_guard.cpp
  checkpoint/gguf/config.cpp
  checkpoint/gguf/file.cpp
  checkpoint/gguf/tensors.cpp
  checkpoint/import.cpp
  checkpoint/import_block.cpp
  checkpoint/importers/floats.cpp
  checkpoint/importers/gate_up.cpp
  checkpoint/importers/ggml.cpp
  checkpoint/importers/importers.cpp
  checkpoint/importers/integers.cpp
  checkpoint/importers/mlx.cpp
  checkpoint/importers/stacks.cpp
  checkpoint/mapped_file.cpp
  checkpoint/names.cpp
  checkpoint/ngram_table.cpp
  checkpoint/plain.cpp
  checkpoint/projection.cpp
  checkpoint/safetensors.cpp
  checkpoint/scheme.cpp
  checkpoint/shifted_norms.cpp
  nn/chunks.cpp
  nn/decoder/connections.cpp
  nn/decoder/decoder.cpp
  nn/decoder/delta_net.cpp
  nn/decoder/feed_forward.cpp
  nn/decoder/loader.cpp
  nn/decoder/mtp_input.cpp
  nn/decoder/ngram_layer.cpp
  nn/decoder/part_weights.cpp
  nn/decoder/self_attention.cpp
  nn/experts.cpp
  nn/layers.cpp
  nn/memory.cpp
  nn/moe.cpp
  nn/offload/cost_model.cpp
  nn/offload/expert_cache.cpp
  nn/offload/host_channel.cpp
  nn/offload/host_experts.cpp
  nn/offload/offloaded_layer.cpp
  nn/offload/prefetcher.cpp
  nn/packing.cpp
  nn/planner.cpp
  nn/quantization.cpp
  engine/cache.cpp
  engine/drafter.cpp
  engine/generation_config.cpp
  engine/loaded_model.cpp
  engine/model.cpp
  engine/mtp_drafts.cpp
  engine/prefix_cache.cpp
  engine/profiler.cpp
  engine/runner.cpp
  engine/sampler.cpp
  engine/scheduler.cpp
  engine/step.cpp
  testing/reference.cpp
  testing/synthetic.cpp
  backends.cpp)

# Tests spend most of their time in the reference, which is not what they test.
set_source_files_properties(testing/reference.cpp TARGET_DIRECTORY switchglu
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O3;-fno-sanitize=all")

# Each header in families/models defines a function of its own name.
file(GLOB models CONFIGURE_DEPENDS families/models/*.h)
foreach(header ${models})
  cmake_path(GET header STEM name)
  string(APPEND includes "#include \"families/models/${name}.h\"\n")
  string(APPEND functions "models::${name}, ")
endforeach()
configure_file(families/families.cpp.in families.cpp @ONLY)
target_sources(switchglu PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/families.cpp)

include(cpu/sources.cmake)
# The GPU's heuristics need no CUDA, so that every build tests them.
target_sources(switchglu PRIVATE cuda/chain/tiling.cpp cuda/gemm/heuristics.cpp)
if(SWITCHGLU_WITH_CUDA)
  include(cuda/sources.cmake)
endif()
