// Quantize one block of activations in a lane's registers, bit for bit as format.py does.
//
// What the hardware conversion does with NaN, subnormals and scale exponent 0 is not established.
// No result here depends on it: integer code finds those blocks.
#pragma once

#include "common.h"

namespace mxfp4 {

struct InputBlock {
  Vector<u32, 4> words[4];
};

struct Quantized {
  Codes codes;
  u32 scale;
};

// Magnitudes are compared as the bits of a float32, which order NaN above Inf.
constexpr u32 INFINITY_BITS = 0x7f800000;
constexpr u32 EXPONENT_SHIFT = 23;
constexpr u32 EVEN_RULE_CARRY = 0x200000;        // from 1.75 up, the scale doubles
constexpr u32 LARGEST_UNSATURATED = 0x7f5fffff;  // a doubled scale above this would overflow
constexpr u32 SCALE_BELOW_LARGEST = 2;           // the largest code, 6, has the exponent 2
// From this scale up, a subnormal rounds to code 0 whether or not the hardware flushes it.
constexpr u32 SMALLEST_SAFE_SCALE = 3;
constexpr u32 SMALLEST_SAFE_BITS = (SMALLEST_SAFE_SCALE + SCALE_BELOW_LARGEST) << EXPONENT_SHIFT;

constexpr bool IS_BFLOAT16 = __is_same(Input, bfloat16);

// The extremes of the blocks that a lane has quantized.
class Extremes {
 public:
  MXFP4_INLINE void note(u32 block_largest) {
    largest_ = larger(largest_, block_largest);
    below_smallest_ = smaller(below_smallest_, block_largest - 1);  // zero wraps, and is left out
  }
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

MXFP4_INLINE float power_of_two(u32 biased_exponent) {
  return __builtin_bit_cast(float, biased_exponent << EXPONENT_SHIFT);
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
MXFP4_INLINE Codes convert_block(Codes codes, PairAt pair_at, float scale) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    codes[word] = convert_pair<BYTE>(codes[word], pair_at(word, BYTE), scale);
  }
  if constexpr (BYTE < 3) return convert_block<BYTE + 1>(codes, pair_at, scale);
  return codes;
}

// All four bytes of each word get overwritten. Starting from the input's own registers saves moves.
MXFP4_INLINE Codes any_codes(const InputBlock& block) {
  return {block.words[0].x, block.words[1].x, block.words[2].x, block.words[3].x};
}

MXFP4_INLINE u32 largest_bfloat16(const InputBlock& block) {
  Vector<u16, 2> largest = {};
#pragma unroll
  for (int pair = 0; pair < BLOCK / 2; ++pair) {
    const u32 magnitudes = block.words[pair / 4][pair % 4] & 0x7fff7fff;
    largest = larger(largest, __builtin_bit_cast(Vector<u16, 2>, magnitudes));
  }
  return u32(larger<u16>(largest.x, largest.y)) << 16;
}

// The short way, straight from bfloat16. It is wrong for a block that `Extremes` calls tiny.
MXFP4_INLINE Quantized quantize_directly(const InputBlock& block, Extremes& extremes) {
  const u32 largest = largest_bfloat16(block);
  extremes.note(largest);
  const u32 scale = scale_byte<SMALLEST_SAFE_SCALE>(largest);
  const auto pair_at = [&](int word, int byte) -> u32 { return block.words[word][byte]; };
  return {convert_block(any_codes(block), pair_at, power_of_two(scale)), scale};
}

// format.rotate_blocks, in its order of operations.
MXFP4_INLINE void rotate(float (&values)[BLOCK]) {
#pragma unroll
  for (int distance = 1; distance < BLOCK; distance *= 2) {
#pragma unroll
    for (int low = 0; low < BLOCK; ++low) {
      if (low & distance) continue;
      const float first = values[low], second = values[low + distance];
      values[low] = first + second;
      values[low + distance] = first - second;
    }
  }
#pragma unroll
  for (float& value : values) value *= 0.17677669529663687f;  // 32^-0.5
}

// The general way, through float32. It is right for every finite block.
MXFP4_INLINE Quantized quantize_through_floats(const InputBlock& block, Extremes& extremes) {
  float values[BLOCK];
#pragma unroll
  for (int index = 0; index < BLOCK; ++index) {
    values[index] = __builtin_bit_cast(Vector<Input, 8>, block.words[index / 8])[index % 8];
  }
  if constexpr (ROTATE) rotate(values);

  u32 largest = 0;
  if constexpr (IS_BFLOAT16 && !ROTATE) {
    largest = largest_bfloat16(block);
  } else {
#pragma unroll
    for (float value : values) largest = larger(largest, __builtin_bit_cast(u32, value) & ~0u >> 1);
  }
  extremes.note(largest);

  // float16 never comes near float32's subnormals, so there the conversion itself can divide.
  const u32 scale = scale_byte<IS_BFLOAT16 ? 0 : SMALLEST_SAFE_SCALE>(largest);
  const float factor = IS_BFLOAT16 ? power_of_two(254 - scale) : 1;
  const float divisor = IS_BFLOAT16 ? 1 : power_of_two(scale);
  const auto pair_at = [&](int word, int byte) {
    return Vector<float, 2>{values[8 * word + 2 * byte], values[8 * word + 2 * byte + 1]} * factor;
  };
  return {convert_block(any_codes(block), pair_at, divisor), scale};
}

}  // namespace mxfp4
