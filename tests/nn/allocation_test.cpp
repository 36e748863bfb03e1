// A call takes nothing from the heap. This file replaces `operator new` for all the tests, to
// count.

#include <cstdlib>
#include <new>

#include "tests/support/target.h"

namespace {

thread_local std::size_t allocations = 0;

}  // namespace

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes == 0 ? 1 : bytes);
}
void* operator new(std::size_t bytes) {
  void* memory = operator new(bytes, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

namespace switchglu::test {
namespace {

SWITCHGLU_ON_EVERY_TARGET(Allocation);

TEST_P(Allocation, APlanAllocatesItsReasonButACallNothing) {
  const SyntheticGlu synthetic(small_spec());
  const SwitchGLU layer = load(synthetic).packed;
  for (const int tokens : {1, 10, 200}) {
    const Batch batch = bench::random_batch(small_spec(), tokens, 2, DType::kBFloat16);
    const bench::StagedCall call(layer, batch, GetParam().options());
    const std::size_t before = allocations;
    call.run(layer);
    EXPECT_EQ(allocations, before);
    expect_on_target(layer.plan(tokens, 2, batch.dtype, call.options));
    EXPECT_GT(allocations, before);
  }
}

}  // namespace
}  // namespace switchglu::test
