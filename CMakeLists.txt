cmake_minimum_required(VERSION 3.22)
project(switchglu VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Fused kernels for the expert layers of quantized Mixture-of-Experts models")

set(SWITCHGLU_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO (if nvcc is found)")
option(SWITCHGLU_PYTHON "Build the Python extension, as pip does" OFF)
option(SWITCHGLU_TESTS "Build the tests" OFF)
option(SWITCHGLU_WERROR "Treat warnings as errors" OFF)
option(SWITCHGLU_PRECOMPILE "Precompile common headers, which clang-tidy cannot read" OFF)
mark_as_advanced(SWITCHGLU_PRECOMPILE)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/cuda.cmake)
include(cmake/dependencies.cmake)

# What every target of this project compiles with: private headers, warnings, fmt and OpenMP.
add_library(switchglu_internal INTERFACE)
target_include_directories(switchglu_internal INTERFACE src)
target_link_libraries(switchglu_internal INTERFACE fmt::fmt OpenMP::OpenMP_CXX)
target_compile_options(switchglu_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall,-Wextra>")
if(SWITCHGLU_WERROR)
  target_compile_options(switchglu_internal INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Werror>" "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
endif()
if(SWITCHGLU_PRECOMPILE)
  target_precompile_headers(switchglu_internal INTERFACE <algorithm> <filesystem> <functional> <map>
    <optional> <set> <span> <vector> <fmt/format.h> <fmt/ranges.h>)
endif()
if(SWITCHGLU_WITH_CUDA)
  target_compile_definitions(switchglu_internal INTERFACE SWITCHGLU_WITH_CUDA)
  target_link_libraries(switchglu_internal INTERFACE CUDA::cudart_static)
endif()

add_library(switchglu STATIC)
add_library(switchglu::switchglu ALIAS switchglu)
target_compile_features(switchglu PUBLIC cxx_std_20)
target_include_directories(switchglu PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(switchglu PRIVATE $<BUILD_INTERFACE:switchglu_internal>)
add_subdirectory(src)
add_subdirectory(src/c_api)
add_subdirectory(bench)
include(cmake/install.cmake)

if(SWITCHGLU_PYTHON)
  add_subdirectory(python)
endif()

if(SWITCHGLU_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
