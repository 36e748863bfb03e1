#include <gtest/gtest.h>

#include <cmath>

#include "core/floats.h"

namespace switchglu {
namespace {

/// Every finite value survives a round trip, and a midpoint goes to its even neighbour.
template <class T>
void expect_nearest_even(std::uint16_t infinity) {
  for (std::uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = to_float(T{bits});
    const float high = to_float(T{static_cast<std::uint16_t>(bits + 1)});
    const float middle = low + (high - low) / 2;
    ASSERT_EQ(from_float<T>(low).bits, bits);
    ASSERT_EQ(from_float<T>(-low).bits, bits | 0x8000);
    ASSERT_EQ(from_float<T>(middle).bits, bits + bits % 2);
    ASSERT_EQ(from_float<T>(std::nextafter(middle, low)).bits, bits);
    ASSERT_EQ(from_float<T>(std::nextafter(middle, high)).bits, bits + 1);
  }
  EXPECT_EQ(from_float<T>(INFINITY).bits, infinity);
  EXPECT_EQ(to_float(T{infinity}), INFINITY);
  EXPECT_TRUE(std::isnan(to_float(from_float<T>(float_from_bits(kInfinityBits + 1)))));
}

TEST(Floats, BFloat16RoundsToNearestEven) { expect_nearest_even<BFloat16>(0x7F80); }

TEST(Floats, Float16RoundsToNearestEven) {
  expect_nearest_even<Float16>(0x7C00);
  EXPECT_EQ(to_float(Float16{0x3C00}), 1);
  EXPECT_EQ(to_float(Float16{1}), 0x1p-24F);
  EXPECT_EQ(to_float(from_float<Float16>(65519)), 65504);
  EXPECT_EQ(to_float(from_float<Float16>(65520)), INFINITY);
}

TEST(Floats, ByteScalesKeepTheirSmallestAndLargestValues) {
  EXPECT_EQ(to_float(E4M3{1}), 0x1p-9F);
  EXPECT_EQ(to_float(E4M3{0xFE}), -448);
  EXPECT_TRUE(std::isnan(to_float(E4M3{0x7F})));
  EXPECT_EQ(to_float(E8M0{0}), 0x1p-127F);
  EXPECT_EQ(to_float(E8M0{254}), 0x1p127F);
  EXPECT_TRUE(std::isnan(to_float(E8M0{255})));
}

}  // namespace
}  // namespace switchglu
