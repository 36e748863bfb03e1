// AMX's bfloat16 products, beside AVX-512 with byte instructions.

#include "cpu/isa/avx512.h"
#include "cpu/kernels/matrix.h"

namespace switchglu::cpu {
namespace {

using matrix::kSide;

/// Registers 0 to 3 hold totals, 4 and 5 tokens, and 6 and 7 weights. Other libraries on the thread
/// configure them otherwise, so each product does it anew.
class AmxUnit {
 public:
  AmxUnit() {
    struct alignas(kCacheLine) Configuration {
      std::array<std::uint8_t, 16> palette{1};
      std::array<std::uint16_t, 16> line_bytes{64, 64, 64, 64, 64, 64, 64, 64};
      std::array<std::uint8_t, 16> lines{16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kSquares;
    _tile_loadconfig(&kSquares);
  }
  AmxUnit(const AmxUnit&) = delete;
  AmxUnit& operator=(const AmxUnit&) = delete;
  ~AmxUnit() { _tile_release(); }

  SWITCHGLU_INLINE static void add(const matrix::Chunk& chunk, int steps, int tile, int token,
                                   bool is_tall, bool starts, BlockRow* totals) {
    constexpr std::size_t kPitch = sizeof(BlockRow);
    constexpr std::size_t kLine = sizeof(matrix::Line);
    const auto square = [&](int index) {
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
      _tile_loadd(0, square(0), kPitch);
      _tile_loadd(1, square(1), kPitch);
      if (is_tall) _tile_loadd(2, square(2), kPitch);
      if (is_tall) _tile_loadd(3, square(3), kPitch);
    }
    for (int step = 0; step < steps; ++step) {
      _tile_loadd(4, &chunk.tokens[step][token], kLine);
      _tile_loadd(6, &chunk.weights[tile][step * kSide], kLine);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, &chunk.weights[tile + 1][step * kSide], kLine);
      _tile_dpbf16ps(1, 4, 7);
      if (!is_tall) continue;
      _tile_loadd(5, &chunk.tokens[step][token + kSide], kLine);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, square(0), kPitch);
    _tile_stored(1, square(1), kPitch);
    if (is_tall) _tile_stored(2, square(2), kPitch);
    if (is_tall) _tile_stored(3, square(3), kPitch);
    asm volatile("" ::: "memory");
  }
};

struct Amx : Avx512 {
  using Unit = AmxUnit;

  static Words couples(Floats even, Floats odd) {
    const Words high_halves =
        Words{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} * 0x101 + 0x302;
    return reinterpret_cast<Words>(_mm512_mask_shuffle_epi8(
        reinterpret_cast<__m512i>(odd), 0x3333333333333333, reinterpret_cast<__m512i>(even),
        reinterpret_cast<__m512i>(high_halves)));
  }
};

}  // namespace

constinit const CodecTable amx_codecs = matrix::make_table<Amx>(Codecs{});

}  // namespace switchglu::cpu
