// Whatever the compiler makes of 128-bit vectors on any processor.

#include "cpu/isa/table.h"

namespace switchglu::cpu {
namespace {

struct Portable {
  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 16;
  static constexpr float kE4M3Factor = 1;
  static constexpr float kLevelFactor = 1;

  using Floats = Vector<float, kLanes>;
  using Words = Vector<std::uint32_t, kLanes>;

  static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

  template <class Narrow>
  static Words extend(const Narrow* from) {
    return __builtin_convertvector(load_unaligned<Vector<Narrow, kLanes>>(from), Words);
  }

  static Floats widen(const Float16* from) {
    const Words bits = extend(&from->bits);
    const Floats special = from_bits<Portable>((bits >> 15 << 31) | kInfinityBits | (bits << 13));
    return (bits & 0x7C00) == 0x7C00 ? special : finite<5, 10>(bits);
  }

  static Floats widen(const E4M3* from) { return finite<4, 3>(extend(&from->bits)); }

  static Vector<std::uint16_t, kLanes> narrow(Floats values) {
    Vector<std::uint16_t, kLanes> halves{};
    for (int lane = 0; lane < kLanes; ++lane) halves[lane] = from_float<Float16>(values[lane]).bits;
    return halves;
  }

  static Floats level(ByteTable table, Words words, int i) {
    Floats levels{};
    for (int lane = 0; lane < kLanes; ++lane) levels[lane] = table[words[lane] >> 4 * i & 15];
    return levels;
  }

  /// `finite_minifloat` of each word's low bits.
  template <int kExponent, int kMantissa>
  static Floats finite(Words codes) {
    constexpr std::uint32_t kBias = (1U << (kExponent - 1)) - 1;
    constexpr int kSignBit = kExponent + kMantissa;
    const Words magnitude = codes & ((1U << kSignBit) - 1);
    const Floats normal =
        from_bits<Portable>((magnitude << (23 - kMantissa)) + ((127 - kBias) << 23));
    // Read as normal, a subnormal is halfway between its value and the smallest normal number.
    const Floats subnormal = normal + normal - float_from_bits((128 - kBias) << 23);
    const Floats value = subnormal < normal ? subnormal : normal;
    return from_bits<Portable>(reinterpret_cast<Words>(value) | (codes >> kSignBit << 31));
  }
};

}  // namespace

constinit const Kernels portable_kernels = make_kernels<Portable>(Codecs{});

}  // namespace switchglu::cpu
