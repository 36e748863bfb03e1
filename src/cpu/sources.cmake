target_sources(switchglu PRIVATE
  cpu/attention.cpp
  cpu/batches.cpp
  cpu/choice.cpp
  cpu/contention.cpp
  cpu/cpu_backend.cpp
  cpu/crew.cpp
  cpu/drawing.cpp
  cpu/fused.cpp
  cpu/gather_qmm.cpp
  cpu/gating.cpp
  cpu/in_place.cpp
  cpu/layout.cpp
  cpu/linear.cpp
  cpu/memory.cpp
  cpu/pack.cpp
  cpu/passes.cpp
  cpu/processor.cpp
  cpu/product.cpp
  cpu/quantizing.cpp
  cpu/residual.cpp
  cpu/rows.cpp
  cpu/selection.cpp)
set_source_files_properties(cpu/quantizing.cpp TARGET_DIRECTORY switchglu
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
