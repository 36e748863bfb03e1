#include "cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "switchglu/device.h"

namespace switchglu::cpu {

std::shared_ptr<void> allocate(std::size_t bytes) {
  // On small pages, a stream of weights would wait for a page walk every 4 KB.
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  const bool is_large = bytes >= kHugePage;
  void* memory = nullptr;
  if (posix_memalign(&memory, is_large ? kHugePage : kAlignment, std::max(bytes, kAlignment)) !=
      0) {
    throw std::bad_alloc();
  }
#ifdef MADV_HUGEPAGE
  if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);  // only advice: a refusal costs only speed
#endif
  return {memory, std::free};
}

}  // namespace switchglu::cpu
