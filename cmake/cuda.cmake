# Decides whether the CUDA back end is built, and sets SWITCHGLU_WITH_CUDA.

set(SWITCHGLU_WITH_CUDA ${SWITCHGLU_CUDA})
if(SWITCHGLU_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(SWITCHGLU_WITH_CUDA OFF)
  if(CMAKE_CUDA_COMPILER)
    set(SWITCHGLU_WITH_CUDA ON)
  endif()
endif()

if(SWITCHGLU_WITH_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(has_default_architectures ON)
    # Machine code for Ampere, Ada and Hopper; other GPUs compile Hopper's PTX when they load it.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  enable_language(CUDA)
  if(has_default_architectures AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 120-real)  # GeForce and RTX PRO Blackwell
  endif()
  if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)([1-7][0-9])($|[^0-9])")
    message(FATAL_ERROR "The CUDA architectures include ${CMAKE_MATCH_2}, but the kernels need 80 "
                        "or later. SWITCHGLU_CUDA=OFF builds for the CPU alone.")
  endif()
  find_package(CUDAToolkit 12.0 REQUIRED)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # which learnt nvcc's flag; Debian 12 has 3.25.1
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
endif()
message(STATUS "switchglu: CUDA ${SWITCHGLU_WITH_CUDA} ${CMAKE_CUDA_ARCHITECTURES}")
