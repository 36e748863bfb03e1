target_sources(switchglu PRIVATE
  cuda/attention/attention.cu
  cuda/attention/indexer.cu
  cuda/backend.cpp
  cuda/delta_rule/delta_rule.cu
  cuda/gemm/launch.cpp
  cuda/ops/activation.cu
  cuda/ops/decoder.cu
  cuda/ops/moe.cu
  cuda/ops/quantize.cu
  cuda/ops/row_operators.cu
  cuda/ops/rows.cu
  cuda/ops/top_k.cu
  cuda/pack.cu
  cuda/runtime.cpp)
set_source_files_properties(cuda/ops/quantize.cu TARGET_DIRECTORY switchglu
  PROPERTIES COMPILE_OPTIONS --fmad=false)  # see formats/quantizer.h

# WGMMA exists only in sm_90a, whose code runs on nothing else.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "90|native|all")
  add_library(switchglu_wgmma OBJECT)
  set_target_properties(switchglu_wgmma PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_include_directories(switchglu_wgmma PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(switchglu_wgmma PRIVATE switchglu_internal)
  target_sources(switchglu PRIVATE $<TARGET_OBJECTS:switchglu_wgmma>)
  target_compile_definitions(switchglu PRIVATE SWITCHGLU_WITH_WGMMA)
endif()

# Compiles the GEMM kernels of a codec that formats/codecs/HEADER.h defines.
function(switchglu_add_codec header codec)
  string(MAKE_C_IDENTIFIER ${codec} name)
  foreach(target switchglu switchglu_wgmma)
    if(TARGET ${target})
      string(COMPARE EQUAL ${target} switchglu_wgmma wgmma)
      configure_file(cuda/gemm/instantiate.cu.in ${name}${target}.cu @ONLY)
      target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}${target}.cu)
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
