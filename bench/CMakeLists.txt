# The measuring behind `switchglu bench`. The tests stage their calls with it too.
add_library(switchglu_bench STATIC EXCLUDE_FROM_ALL
  array.cpp
  batch.cpp
  benchmark.cpp
  cpu_machine.cpp
  floor.cpp
  machine.cpp
  random_model.cpp
  staged_call.cpp)
target_include_directories(switchglu_bench PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(switchglu_bench PUBLIC switchglu switchglu_internal)
set_source_files_properties(cpu_machine.cpp
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -ffp-contract=fast)
if(SWITCHGLU_WITH_CUDA)
  target_sources(switchglu_bench PRIVATE cuda_machine.cu dense_rate.cpp)
  target_link_libraries(switchglu_bench PRIVATE ${CMAKE_DL_LIBS})
endif()
