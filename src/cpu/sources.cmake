target_sources(switchglu PRIVATE
  cpu/attention/attention.cpp
  cpu/backend.cpp
  cpu/contention.cpp
  cpu/gemm/experts.cpp
  cpu/gemm/grouped_gemm.cpp
  cpu/gemm/unpacked.cpp
  cpu/heuristics.cpp
  cpu/ops/offload.cpp
  cpu/ops/quantize.cpp
  cpu/ops/small_ops.cpp
  cpu/pack.cpp
  cpu/processor.cpp
  cpu/threads.cpp)
set_source_files_properties(cpu/ops/quantize.cpp TARGET_DIRECTORY switchglu
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON
             COMPILE_OPTIONS -ffp-contract=off)  # see formats/quantizer.h

# Kernels are optimised in every kind of build: inlining is what keeps the standard library's
# functions, compiled with wide instructions, from reaching the linker. They fuse a product with a
# sum only where they say so, since their bits must not depend on how a loop was unrolled.
set(SWITCHGLU_KERNEL_OPTIONS -O3 CACHE STRING "For the CPU's kernels; they must leave no weak symbols")
mark_as_advanced(SWITCHGLU_KERNEL_OPTIONS)
function(switchglu_add_isa name)
  target_sources(switchglu PRIVATE cpu/isa/${name}.cpp)
  set_source_files_properties(cpu/isa/${name}.cpp TARGET_DIRECTORY switchglu
    PROPERTIES SKIP_PRECOMPILE_HEADERS ON
               COMPILE_OPTIONS "${SWITCHGLU_KERNEL_OPTIONS};-ffp-contract=off;${ARGN}")
endfunction()

switchglu_add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  switchglu_add_isa(avx2 -mavx2 -mfma -mf16c)
  switchglu_add_isa(avx512 -mavx512f -mfma -mf16c)
  switchglu_add_isa(vnni -mavx512bw -mavx512vnni -mfma -mf16c)
  switchglu_add_isa(amx -mavx512bw -mamx-tile -mamx-bf16 -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  switchglu_add_isa(neon)
endif()
