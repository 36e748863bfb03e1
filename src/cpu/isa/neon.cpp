// AArch64's Advanced SIMD, which every such processor has.

#ifdef __aarch64__

#include <arm_neon.h>

#include "cpu/isa/table.h"

namespace switchglu::cpu {
namespace {

struct Neon {
  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 32;
  static constexpr float kE4M3Factor = 0x1p-8F;
  static constexpr float kLevelFactor = 0x1p24F;

  using Floats = Vector<float, kLanes>;
  using Words = Vector<std::uint32_t, kLanes>;

  static Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

  static Words extend(const std::uint8_t* from) { return vmovl_u16(shorts(from)); }
  static Words extend(const std::uint16_t* from) {
    return vmovl_u16(load_unaligned<uint16x4_t>(from));
  }

  static Floats widen(const Float16* from) {
    return vcvt_f32_f16(load_unaligned<float16x4_t>(from));
  }

  static float16x4_t narrow(Floats values) { return vcvt_f16_f32(values); }

  /// Moves the fields to their places in a float16, whose conversion knows about subnormals.
  static Floats widen(const E4M3* from) {
    const uint16x4_t codes = shorts(&from->bits);
    return vcvt_f32_f16(vreinterpret_f16_u16(((codes & 0x7F) << 7) | (codes >> 7 << 15)));
  }

  /// Looks the byte up into the top of the word. Other indices give zeros.
  static Floats level(ByteTable table, Words words, int i) {
    const Words indices = (words >> (4 * i) << 28 >> 4) | 0xFFFFFF;
    return vcvtq_f32_s32(vreinterpretq_s32_s8(vqtbl1q_s8(table, vreinterpretq_u8_u32(indices))));
  }

  static uint16x4_t shorts(const std::uint8_t* bytes) {
    return vget_low_u16(vmovl_u8(vcreate_u8(load_unaligned<std::uint32_t>(bytes))));
  }
};

}  // namespace

constinit const Kernels neon_kernels = make_kernels<Neon>(Codecs{});

}  // namespace switchglu::cpu

#endif
