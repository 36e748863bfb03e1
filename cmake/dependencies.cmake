# Each library comes from the system, or else from a pinned release.

include(FetchContent)

macro(switchglu_dependency name version url)
  find_package(${name} ${version} QUIET)
  if(NOT ${name}_FOUND)
    FetchContent_Declare(${name} URL ${url})
    FetchContent_MakeAvailable(${name})
  endif()
endmacro()

find_package(OpenMP REQUIRED COMPONENTS CXX)
switchglu_dependency(fmt 8.1 https://github.com/fmtlib/fmt/archive/refs/tags/10.2.1.tar.gz)
switchglu_dependency(nlohmann_json 3.10
  https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz)
if(SWITCHGLU_TESTS)
  set(INSTALL_GTEST OFF)
  switchglu_dependency(GTest 1.11
    https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz)
endif()
