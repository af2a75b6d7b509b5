// One step of one tile: FP4 weights times activations of 4, 8 or 16 bits.
#pragma once

#include "software.h"

namespace mxfp4 {

// The builtins take operands wide enough for FP8, and FP4 uses the lower half.
MXFP4_INLINE Vector<int, 8> widen(const Block<4>& block) {
  return Vector<int, 8>(
      __builtin_shufflevector(block.words[0], block.words[0], 0, 1, 2, 3, -1, -1, -1, -1));
}

MXFP4_INLINE Vector<int, 8> widen(const Block<8>& block) {
  return Vector<int, 8>(
      __builtin_shufflevector(block.words[0], block.words[1], 0, 1, 2, 3, 4, 5, 6, 7));
}

// Clang 20 gets the choice of a byte wrong without an error: it drops that of a matrix
// instruction's scale, and takes byte 1 for byte 2 in the conversion from FP4.
constexpr bool SELECTS_BYTES = __clang_major__ >= 22;

// The two constants say which byte of each `scale` counts. The card misreads a scale that is not in
// a vector register.
template <int WEIGHT_BYTE = 0, int INPUT_BYTE = 0, int BITS, typename Tile>
MXFP4_INLINE Tile multiply_tile(const Quantized& weight, const Block<BITS>& input, Tile sums) {
  constexpr int E4M3 = 0, FP4 = 4, FORMAT = BITS == 4 ? FP4 : E4M3;
  constexpr int LEFT = SELECTS_BYTES ? WEIGHT_BYTE : 0, RIGHT = SELECTS_BYTES ? INPUT_BYTE : 0;
  const auto left = widen(weight), right = widen(input);
  const u32 left_scale = weight.scale >> 8 * (WEIGHT_BYTE - LEFT);
  const u32 right_scale = input.scale >> 8 * (INPUT_BYTE - RIGHT);
  if constexpr (sizeof(Tile) == sizeof(Quad)) {
    return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(left, right, sums, FP4, FORMAT, LEFT,
                                                            left_scale, RIGHT, right_scale);
  } else {
    return __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(left, right, sums, FP4, FORMAT, LEFT,
                                                           left_scale, RIGHT, right_scale);
  }
}

// The result of a 32 x 32 instruction with FP8 takes 20 wait states. LLVM looks back over only 19,
// so it misses a use that comes exactly one too early.
MXFP4_INLINE void wait_for_products() {
  if constexpr (OPERAND_BITS == 8 && TILE == 32) {
    keep_order();
    asm volatile("s_nop 15\ns_nop 3");
    keep_order();
  }
}

// An FP8 lane does not hold one block. Of the step's half blocks, part p of the wave holds number p
// and number p + STEP_BLOCKS. With L and H for the halves of each part's own block:
//
//   L0 L1 L2 L3    swap rows of 16    L0 H0 L2 H2    swap rows of 32    L0 H0 L1 H1
//   H0 H1 H2 H3          ->           L1 H1 L3 H3          ->           L2 H2 L3 H3
MXFP4_INLINE void deal_half_blocks(Block<8>& block) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    Vector<u32, 2> pair = {block.words[0][word], block.words[1][word]};
    if constexpr (TILE == 16) pair = __builtin_amdgcn_permlane16_swap(pair.x, pair.y, false, false);
    pair = __builtin_amdgcn_permlane32_swap(pair.x, pair.y, false, false);
    block.words[0][word] = pair.x;
    block.words[1][word] = pair.y;
  }
}

template <int BYTE>
MXFP4_INLINE u32 decode_pair(u32 codes, float scale) {
  if constexpr (IS_BFLOAT16) {
    return __builtin_bit_cast(u32, __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, scale, BYTE));
  }
  return __builtin_bit_cast(u32, __builtin_amdgcn_cvt_scalef32_pk_f16_fp4(codes, scale, BYTE));
}

MXFP4_INLINE Words decode_word(u32 codes, float scale) {
  const u32 turned = __builtin_rotateleft32(codes, 16);  // its middle bytes are now at the ends
  return {decode_pair<0>(codes, scale),
          SELECTS_BYTES ? decode_pair<1>(codes, scale) : decode_pair<3>(turned, scale),
          SELECTS_BYTES ? decode_pair<2>(codes, scale) : decode_pair<0>(turned, scale),
          decode_pair<3>(codes, scale)};
}

// Eight 16-bit values of each operand in each lane.
template <typename Tile>
MXFP4_INLINE Tile multiply_words(Words left, Words right, Tile sums) {
  constexpr bool IS_SMALL = sizeof(Tile) == sizeof(Quad);
  using Brains = Vector<bfloat16, 8>;
  using Halves = Vector<float16, 8>;
  if constexpr (!HAS_FP4) {
    return software::multiply_words(left, right, sums);
  } else if constexpr (IS_SMALL && IS_BFLOAT16) {
    return __builtin_amdgcn_mfma_f32_16x16x32_bf16(Brains(left), Brains(right), sums, 0, 0, 0);
  } else if constexpr (IS_SMALL) {
    return __builtin_amdgcn_mfma_f32_16x16x32_f16(Halves(left), Halves(right), sums, 0, 0, 0);
  } else if constexpr (IS_BFLOAT16) {
    return __builtin_amdgcn_mfma_f32_32x32x16_bf16(Brains(left), Brains(right), sums, 0, 0, 0);
  } else {
    return __builtin_amdgcn_mfma_f32_32x32x16_f16(Halves(left), Halves(right), sums, 0, 0, 0);
  }
}

// No instruction multiplies FP4 by 16 bits, so the weights are decoded. Each of four products takes
// a quarter of every lane's block, which reorders K alike on both sides.
template <typename Tile>
MXFP4_INLINE Tile multiply_tile(const Quantized& weight, const Block<16>& input, Tile sums) {
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const u32 codes = weight.words[0][quarter];
    const Words left = HAS_FP4 ? decode_word(codes, power_of_two(weight.scale))
                               : software::decode_word(codes, weight.scale);
    sums = multiply_words(left, input.words[quarter], sums);
  }
  return sums;
}

// Decoded weights must be normal and finite in their 16-bit type. So the scale bytes from a row's
// top one down by SPAN are moved into that range, and the sums are moved back.
class ScaleWindow {
 public:
  static constexpr int SPAN = 24;  // that of ScaleSpread.FITS_FLOAT16

  // `range` is a row's entry in `row_ranges`: its top scale byte, and above it its ScaleSpread.
  static MXFP4_INLINE ScaleWindow of_row(u32 range) { return ScaleWindow(range & 0xff); }
  static MXFP4_INLINE bool holds_row(u32 range) { return range >> 8 <= FITS_FLOAT16; }

  MXFP4_INLINE explicit ScaleWindow(int top = 0) : top_(top) {}

  MXFP4_INLINE int shift() const { return smaller(larger(top_, LOWEST + SPAN), HIGHEST) - top_; }

  // A block of zeros may have any scale. Every table of software.h decodes it to zeros.
  MXFP4_INLINE Quantized shifted(Quantized block) const {
    const int scale = int(block.scale & 0xff) + shift();
    block.scale = HAS_FP4 ? smaller(larger(scale, LOWEST), HIGHEST) : scale & 0xff;
    return block;
  }

  // A lane loads one row, and has the sums of others. They are also multiplied by 2^`exponent`.
  MXFP4_INLINE Accumulators shifted_back(Accumulators sums, u32 lane, int exponent = 0) const {
    if (INPUT_BITS != 8 && lanes_where(shift() != 0) == 0) return sums;
#pragma unroll
    for (int index = 0; index < TILE * TILE / LANES; ++index) {
      const u32 row = (index / 4 * STEP_BLOCKS + lane / TILE) * 4 + index % 4;
      sums[index] = __builtin_amdgcn_ldexpf(sums[index], from_lane(row, -shift()) + exponent);
    }
    return sums;
  }

 private:
  static constexpr u32 FITS_FLOAT16 = 1;
  static constexpr int LOWEST = DECODES_TO_BFLOAT16 ? 2 : 114;
  static constexpr int HIGHEST = DECODES_TO_BFLOAT16 ? 252 : 140;

  int top_;
};

// For rows whose scales fit no one window: multiply the blocks of each window apart.
template <int BITS>
MXFP4_INLINE Accumulators multiply_window_by_window(const Quantized& weight,
                                                    const Block<BITS>& input, Accumulators sums,
                                                    int exponent = 0) {
#pragma nounroll
  for (u32 bottom = 0; bottom < 255; bottom += ScaleWindow::SPAN + 1) {
    const bool is_inside = (weight.scale & 0xff) - bottom <= ScaleWindow::SPAN;
    if (lanes_where(is_inside) == 0) continue;
    const ScaleWindow window(bottom + ScaleWindow::SPAN);
    const Quantized inside = {{is_inside ? weight.words[0] : Words{}}, weight.scale};
    const Accumulators part = multiply_tile(window.shifted(inside), input, Accumulators{});
#pragma unroll
    for (int index = 0; index < TILE * TILE / LANES; ++index) {
      sums[index] += __builtin_amdgcn_ldexpf(part[index], exponent - window.shift());
    }
  }
  return sums;
}

}  // namespace mxfp4
