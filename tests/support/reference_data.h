#pragma once

#include <cstdlib>
#include <filesystem>

namespace switchglu::test {

/// The folder with layers/, models/ and quantize/: SWITCHGLU_REFERENCE, or the few in tests/data.
inline std::filesystem::path reference_dir() {
  const char* whole_set = std::getenv("SWITCHGLU_REFERENCE");
  return whole_set != nullptr && *whole_set != '\0' ? whole_set : SWITCHGLU_TEST_DATA;
}

}  // namespace switchglu::test
