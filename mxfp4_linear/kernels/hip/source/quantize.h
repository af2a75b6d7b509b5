// Quantize one block of activations in a lane's registers, bit for bit as format.py does.
//
// What the hardware conversions do with NaN, subnormals, scale exponent 0 and values past FP8's
// range is not established. No result here depends on it: integer code finds those blocks.
#pragma once

#include "floats.h"

namespace mxfp4 {

constexpr u32 EVEN_RULE_CARRY = 0x200000;        // from 1.75 up, the scale doubles
constexpr u32 LARGEST_UNSATURATED = 0x7f5fffff;  // a doubled scale above this would overflow
constexpr u32 SCALE_BELOW_LARGEST = 2;           // the largest code, 6, has the exponent 2
// From this scale up, a subnormal rounds to code 0 whether or not the hardware flushes it.
constexpr u32 SMALLEST_SAFE_SCALE = 3;
constexpr u32 SMALLEST_SAFE_BITS = (SMALLEST_SAFE_SCALE + SCALE_BELOW_LARGEST) << EXPONENT_SHIFT;

// The extremes of the blocks that a lane has quantized.
class Extremes {
 public:
  MXFP4_INLINE void note(u32 block_largest) {
    largest_ = larger(largest_, block_largest);
    below_smallest_ = smaller(below_smallest_, block_largest - 1);  // zero wraps, and is left out
  }
  MXFP4_INLINE u32 largest() const { return largest_; }
  MXFP4_INLINE bool saw_non_finite() const { return largest_ >= INFINITY_BITS; }
  MXFP4_INLINE bool saw_tiny_block() const { return below_smallest_ < SMALLEST_SAFE_BITS; }

 private:
  u32 largest_ = 0, below_smallest_ = ~0u;
};

template <u32 SMALLEST>
MXFP4_INLINE u32 scale_byte(u32 largest) {
  constexpr u32 LOWEST_BITS = (SMALLEST + SCALE_BELOW_LARGEST) << EXPONENT_SHIFT;
  const u32 bounded = smaller(larger(largest, LOWEST_BITS), LARGEST_UNSATURATED);
  return (bounded + EVEN_RULE_CARRY - (SCALE_BELOW_LARGEST << EXPONENT_SHIFT)) >> EXPONENT_SHIFT;
}

// Each conversion fills one byte of a word. Its index must be a constant.
template <int BYTE>
MXFP4_INLINE u32 convert_pair(u32 word, u32 pair, float scale) {
  const auto values = __builtin_bit_cast(Vector<bfloat16, 2>, pair);
  return __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(word, values, scale, BYTE);
}

template <int BYTE>
MXFP4_INLINE u32 convert_pair(u32 word, Vector<float, 2> pair, float scale) {
  return __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(word, pair.x, pair.y, scale, BYTE);
}

// `pair_at(word, byte)` gives the two values of one byte. A register cannot be read right after a
// conversion wrote to it, so the four words take turns.
template <int BYTE = 0, typename PairAt>
MXFP4_INLINE Words convert_block(Words codes, PairAt pair_at, float scale) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    codes[word] = convert_pair<BYTE>(codes[word], pair_at(word, BYTE), scale);
  }
  if constexpr (BYTE < 3) return convert_block<BYTE + 1>(codes, pair_at, scale);
  return codes;
}

// All four bytes of each word get overwritten. Starting from the input's own registers saves moves.
MXFP4_INLINE Words any_codes(const InputBlock& block) {
  return {block.words[0].x, block.words[1].x, block.words[2].x, block.words[3].x};
}

// The short way to FP4, straight from bfloat16. It is wrong for a block that `Extremes` calls tiny.
MXFP4_INLINE Quantized quantize_directly(const InputBlock& block, Extremes& extremes) {
  const u32 largest = largest_magnitude(block);
  extremes.note(largest);
  const u32 scale = scale_byte<SMALLEST_SAFE_SCALE>(largest);
  const auto pair_at = [&](int word, int byte) -> u32 { return block.words[word][byte]; };
  return {{convert_block(any_codes(block), pair_at, power_of_two(scale))}, scale};
}

// The general way, through float32. It is right for every finite block.
MXFP4_INLINE Quantized quantize_through_floats(const InputBlock& block, Extremes& extremes) {
  const Floats floats = rotated_if_asked(block);
  const u32 largest = largest_magnitude(block);
  extremes.note(largest);

  // float16 never comes near float32's subnormals, so there the conversion itself can divide.
  const u32 scale = scale_byte<IS_BFLOAT16 ? 0 : SMALLEST_SAFE_SCALE>(largest);
  const float factor = IS_BFLOAT16 ? power_of_two(254 - scale) : 1;
  const float divisor = IS_BFLOAT16 ? 1 : power_of_two(scale);
  const auto pair_at = [&](int word, int byte) { return floats.pair(4 * word + byte) * factor; };
  return {{convert_block(any_codes(block), pair_at, divisor)}, scale};
}

constexpr float FLOAT8_MAX = 448;

// format.quantize_tokens: `top` is the value that becomes FLOAT8_MAX.
class TokenScale {
 public:
  MXFP4_INLINE TokenScale() : top_(FLOAT8_MAX), factor_(1) {}
  MXFP4_INLINE explicit TokenScale(float top)
      : top_(larger(top, SMALLEST_TOP)), factor_(FLOAT8_MAX / top_) {}
  static MXFP4_INLINE TokenScale fixed(float scale) { return TokenScale(FLOAT8_MAX * scale); }

  MXFP4_INLINE float factor() const { return factor_; }
  MXFP4_INLINE float value() const { return top_ / FLOAT8_MAX; }

 private:
  static constexpr float SMALLEST_TOP = 0x1p-100f;
  float top_, factor_;
};

// The exponent of a token's scale is applied with the products, so that no sum overflows before its
// result does. The rest, which is NaN for a token that is not finite, is applied at the end.
MXFP4_INLINE u32 exponent_of(float scale) {
  return __builtin_bit_cast(u32, scale) >> EXPONENT_SHIFT;
}
MXFP4_INLINE float mantissa_of(float scale) { return 2 * __builtin_amdgcn_frexp_mantf(scale); }

MXFP4_INLINE Block<8> quantize_to_float8(const InputBlock& block, float factor) {
  const Floats floats = rotated_if_asked(block);
  const auto saturated = [&](int index) {
    const Vector<float, 2> pair = floats.pair(index) * factor;
    return Vector<float, 2>{__builtin_amdgcn_fmed3f(pair.x, -FLOAT8_MAX, FLOAT8_MAX),
                            __builtin_amdgcn_fmed3f(pair.y, -FLOAT8_MAX, FLOAT8_MAX)};
  };
  Block<8> rounded = {};
#pragma unroll
  for (int word = 0; word < BLOCK / 4; ++word) {
    const auto low = saturated(2 * word), high = saturated(2 * word + 1);
    const int any_bits = __builtin_bit_cast(int, float(low.x));  // as in any_codes
    const int half = __builtin_amdgcn_cvt_pk_fp8_f32(low.x, low.y, any_bits, false);
    rounded.words[word / 4][word % 4] = __builtin_amdgcn_cvt_pk_fp8_f32(high.x, high.y, half, true);
  }
  return rounded;
}

}  // namespace mxfp4
