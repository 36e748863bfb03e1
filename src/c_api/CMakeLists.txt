# Shared, so that whoever links it needs to know nothing of C++, OpenMP or the CUDA runtime.
add_library(switchglu_c SHARED arguments.cpp c_api.cpp)
target_link_libraries(switchglu_c PRIVATE switchglu switchglu_internal)
target_link_options(switchglu_c PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(switchglu_c PROPERTIES SOVERSION 0)
