target_sources(switchglu PRIVATE
  cuda/attention/attention.cu
  cuda/attention/indexer.cu
  cuda/backend.cpp
  cuda/delta_rule/delta_rule.cu
  cuda/gemm/launch.cpp
  cuda/ops/activation.cu
  cuda/ops/decoder.cu
  cuda/ops/moe.cu
  cuda/ops/offload.cu
  cuda/ops/quantize.cu
  cuda/ops/row_operators.cu
  cuda/ops/rows.cu
  cuda/ops/top_k.cu
  cuda/pack.cu
  cuda/runtime.cpp)
set_source_files_properties(cuda/ops/quantize.cu TARGET_DIRECTORY switchglu
  PROPERTIES COMPILE_OPTIONS --fmad=false)  # see formats/quantizer.h

# Adds a target for kernels, which are compiled for these architectures.
function(switchglu_add_kernels target architectures)
  add_library(${target} OBJECT)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${target} PRIVATE switchglu_internal)
  target_sources(switchglu PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

# The GEMMs take most of a build's time. So a check that only compiles may name fewer architectures,
# and give them SWITCHGLU_GEMM_OPTIONS.
if(NOT DEFINED SWITCHGLU_MMA_ARCHITECTURES)
  set(SWITCHGLU_MMA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})
endif()
switchglu_add_kernels(switchglu_mma "${SWITCHGLU_MMA_ARCHITECTURES}")

# WGMMA exists only in sm_90a, whose code runs on nothing else. Only Hopper runs a chain, too.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "90|native|all")
  switchglu_add_kernels(switchglu_wgmma 90a-real)
  target_sources(switchglu_wgmma PRIVATE cuda/attention/flash_wgmma.cu cuda/chain/chain.cu)
  target_compile_definitions(switchglu PRIVATE SWITCHGLU_WITH_WGMMA)
endif()

# Compiles the GEMM kernels of a codec that formats/codecs/HEADER.h defines.
function(switchglu_add_codec header codec)
  string(MAKE_C_IDENTIFIER ${codec} name)
  foreach(target switchglu_mma switchglu_wgmma)
    if(TARGET ${target})
      string(COMPARE EQUAL ${target} switchglu_wgmma wgmma)
      configure_file(cuda/gemm/instantiate.cu.in ${name}${target}.cu @ONLY)
      set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}${target}.cu)
      target_sources(${target} PRIVATE ${source})
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${SWITCHGLU_GEMM_OPTIONS}")
    endif()
  endforeach()
endfunction()

foreach(bits 2 3 4 5 6 8)
  switchglu_add_codec(affine Affine<${bits}>)
endforeach()
switchglu_add_codec(fp8 Fp8)
switchglu_add_codec(int4 Int4)
foreach(type 2Xxs 2Xs 2S 3Xxs 3S 4Nl 4Xs)
  switchglu_add_codec(i_quants Iq${type})
endforeach()
foreach(bits 2 3 4 5 6)
  switchglu_add_codec(k_quants Q${bits}K)
endforeach()
switchglu_add_codec(mxfp4 Mxfp4)
switchglu_add_codec(mxfp8 Mxfp8)
switchglu_add_codec(nvfp4 Nvfp4)
foreach(type BFloat16 Float16 float)
  switchglu_add_codec(unquantized Unquantized<${type}>)
endforeach()
