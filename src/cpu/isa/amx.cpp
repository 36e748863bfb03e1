// AMX's bfloat16 GEMM, beside AVX-512 with byte instructions.

#include "cpu/gemm/amx.h"

#include "cpu/isa/avx512.h"

namespace switchglu::cpu {
namespace {

using amx::kSide;

/// Registers 0 to 3 hold accumulators, 4 and 5 tokens, and 6 and 7 weights. Other libraries on the
/// thread configure them otherwise, so each GEMM does it anew.
class AmxUnit {
 public:
  AmxUnit() {
    struct alignas(kCacheLine) Configuration {
      std::array<std::uint8_t, 16> palette{1};
      std::array<std::uint16_t, 16> line_bytes{64, 64, 64, 64, 64, 64, 64, 64};
      std::array<std::uint8_t, 16> lines{16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kTiles;
    _tile_loadconfig(&kTiles);
  }
  AmxUnit(const AmxUnit&) = delete;
  AmxUnit& operator=(const AmxUnit&) = delete;
  ~AmxUnit() { _tile_release(); }

  SWITCHGLU_INLINE static void add(const amx::Chunk& chunk, int steps, int tile, int token,
                                   bool has_32_tokens, bool starts, BlockRow* totals) {
    constexpr std::size_t kStride = sizeof(BlockRow);
    constexpr std::size_t kLine = sizeof(amx::Line);
    const auto accumulator = [&](int index) {
      return &totals[token + index / 2 * kSide][(tile + index % 2) * kSide];
    };
    // GCC's intrinsics do not tell it that they touch memory.
    asm volatile("" ::: "memory");
    if (starts) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    } else {
      _tile_loadd(0, accumulator(0), kStride);
      _tile_loadd(1, accumulator(1), kStride);
      if (has_32_tokens) _tile_loadd(2, accumulator(2), kStride);
      if (has_32_tokens) _tile_loadd(3, accumulator(3), kStride);
    }
    for (int step = 0; step < steps; ++step) {
      _tile_loadd(4, &chunk.tokens[step][token], kLine);
      _tile_loadd(6, &chunk.weights[tile][step * kSide], kLine);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, &chunk.weights[tile + 1][step * kSide], kLine);
      _tile_dpbf16ps(1, 4, 7);
      if (!has_32_tokens) continue;
      _tile_loadd(5, &chunk.tokens[step][token + kSide], kLine);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, accumulator(0), kStride);
    _tile_stored(1, accumulator(1), kStride);
    if (has_32_tokens) _tile_stored(2, accumulator(2), kStride);
    if (has_32_tokens) _tile_stored(3, accumulator(3), kStride);
    asm volatile("" ::: "memory");
  }
};

struct Amx : Avx512 {
  using Unit = AmxUnit;

  static Words pack_pairs(Floats even, Floats odd) {
    const Words high_halves =
        Words{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} * 0x101 + 0x302;
    return reinterpret_cast<Words>(_mm512_mask_shuffle_epi8(
        reinterpret_cast<__m512i>(odd), 0x3333333333333333, reinterpret_cast<__m512i>(even),
        reinterpret_cast<__m512i>(high_halves)));
  }
};

}  // namespace

constinit const CodecTable amx_codecs = amx::make_table<Amx>(Codecs{});

}  // namespace switchglu::cpu
