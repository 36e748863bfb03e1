#include <cstddef>

#include "tests/fuzz/checkpoint_case.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  switchglu::test::try_checkpoint({data, size});
  return 0;
}
