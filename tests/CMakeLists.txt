file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
list(FILTER sources EXCLUDE REGEX "/fuzzer.cpp$")
if(NOT SWITCHGLU_WITH_CUDA)
  list(FILTER sources EXCLUDE REGEX "/tests/cuda/(kernels|streams)_test.cpp$")
endif()

add_executable(switchglu_tests ${sources})
target_compile_definitions(switchglu_tests PRIVATE
  SWITCHGLU_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_link_libraries(switchglu_tests PRIVATE switchglu_bench switchglu_c
  GTest::gmock GTest::gtest_main)
# The library does the heavy work, so the tests are compiled for a quick build instead.
target_compile_options(switchglu_tests PRIVATE -O0)
if(SWITCHGLU_PRECOMPILE)
  target_precompile_headers(switchglu_tests PRIVATE <gmock/gmock.h>)
endif()
# In shards, for `ctest -j`. Their number is prime to that of the targets, which cost unequally.
foreach(shard RANGE 6)
  add_test(NAME switchglu_tests_${shard} COMMAND switchglu_tests --gtest_brief=1)
  set_tests_properties(switchglu_tests_${shard} PROPERTIES
    ENVIRONMENT "GTEST_TOTAL_SHARDS=7;GTEST_SHARD_INDEX=${shard}")
endforeach()

# Only Clang can link it: see scripts/fuzz.
add_executable(switchglu_fuzzer EXCLUDE_FROM_ALL fuzz/fuzzer.cpp fuzz/checkpoint_case.cpp)
target_include_directories(switchglu_fuzzer PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(switchglu_fuzzer PRIVATE switchglu switchglu_internal)
target_link_options(switchglu_fuzzer PRIVATE -fsanitize=fuzzer)
