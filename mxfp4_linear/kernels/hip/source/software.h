// What gfx942 lacks instructions for: decoding FP4, and rounding to FP4 and to OCP's FP8.
#pragma once

#include "quantize.h"

namespace mxfp4::software {

// The eight magnitudes of a block, times its scale, as 16-bit floats. A float16 with one bit of
// mantissa has no low byte.
struct alignas(16) Table {
  Vector<u32, 2> high_bytes, low_bytes;
};

constexpr int SCALE_BYTES = 256;

// Reading a table from LDS takes one vector instruction, where computing it takes eight.
MXFP4_INLINE Table& table_of(u32 scale) {
  __attribute__((shared)) Table tables[SCALE_BYTES];
  return tables[scale];
}

// Outside a ScaleWindow's bytes, only a table's zero is right.
MXFP4_INLINE void fill_tables() {
  constexpr int MANTISSA_BITS = DECODES_TO_BFLOAT16 ? 7 : 10, BIAS = DECODES_TO_BFLOAT16 ? 127 : 15;
#pragma unroll
  for (int first = 0; first < SCALE_BYTES; first += THREADS) {
    const u32 scale = (first + __builtin_amdgcn_workitem_id_x()) % SCALE_BYTES;
    Vector<u16, 8> values = {};
#pragma unroll
    for (int code = 1; code < 8; ++code) {
      const int half_steps = code == 1 ? -2 : code - 2;  // from 1.0, which is code 2
      values[code] = (2 * (scale - 127 + BIAS) + half_steps) << (MANTISSA_BITS - 1);
    }
    const auto bytes = __builtin_bit_cast(Vector<u8, 16>, values);
    table_of(scale) = {__builtin_bit_cast(Vector<u32, 2>, Vector<u8, 8>(bytes.odd)),
                       __builtin_bit_cast(Vector<u32, 2>, Vector<u8, 8>(bytes.even))};
  }
  workgroup_barrier();
}

// Each byte of `selectors` picks one of eight bytes.
MXFP4_INLINE u32 pick_bytes(Vector<u32, 2> bytes, u32 selectors) {
  return __builtin_amdgcn_perm(bytes.y, bytes.x, selectors);
}

// Eight codes in 14 instructions, or 12 for float16. They come out as 0 2 4 6 1 3 5 7, so the input
// is put in that order too.
MXFP4_INLINE Words decode_word(u32 codes, u32 scale) {
  const Table& table = table_of(scale);
  Words decoded;
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) {
    const u32 magnitudes = codes >> 4 * odd & 0x07070707, signs = codes << 4 * !odd & 0x80808080;
    const u32 high = pick_bytes(table.high_bytes, magnitudes) | signs;
    const u32 low = DECODES_TO_BFLOAT16 ? pick_bytes(table.low_bytes, magnitudes) : 0;
    decoded[2 * odd] = pick_bytes(Vector<u32, 2>{low, high}, 0x05010400);
    decoded[2 * odd + 1] = pick_bytes(Vector<u32, 2>{low, high}, 0x07030602);
  }
  return decoded;
}

MXFP4_INLINE Block<16> in_decoded_order(Block<16> block) {
#pragma unroll
  for (Words& words : block.words) {
    const auto values = __builtin_bit_cast(Vector<u16, 8>, words);
    words = Words(__builtin_shufflevector(values, values, 0, 2, 4, 6, 1, 3, 5, 7));
  }
  return block;
}

// Its matrix instructions take four 16-bit values from each lane.
template <typename Tile>
MXFP4_INLINE Tile multiply_words(Words left, Words right, Tile sums) {
  constexpr bool IS_SMALL = sizeof(Tile) == sizeof(Quad);
  using Brains = Vector<short, 4>;
  using Halves = Vector<float16, 4>;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Vector<u32, 2> a = half ? left.hi : left.lo, b = half ? right.hi : right.lo;
    if constexpr (IS_SMALL && DECODES_TO_BFLOAT16) {
      sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(Brains(a), Brains(b), sums, 0, 0, 0);
    } else if constexpr (IS_SMALL) {
      sums = __builtin_amdgcn_mfma_f32_16x16x16f16(Halves(a), Halves(b), sums, 0, 0, 0);
    } else if constexpr (DECODES_TO_BFLOAT16) {
      sums = __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(Brains(a), Brains(b), sums, 0, 0, 0);
    } else {
      sums = __builtin_amdgcn_mfma_f32_32x32x8f16(Halves(a), Halves(b), sums, 0, 0, 0);
    }
  }
  return sums;
}

// To the nearest value of a small float format, ties to even. Adding a number so large that its
// last bit is the format's step makes the adder do the rounding.
template <int MANTISSA_BITS>
MXFP4_INLINE float round_to_format(float value, float smallest_normal, float largest) {
  value = __builtin_amdgcn_fmed3f(value, -largest, largest);
  const u32 binade = larger(__builtin_bit_cast(u32, value) & INFINITY_BITS,
                            __builtin_bit_cast(u32, smallest_normal));
  const float shifter = __builtin_bit_cast(float, binade) * (3 << (22 - MANTISSA_BITS));
  return value + shifter - shifter;
}

// The values that `rounded` gives are exact in the operands' type, so cutting them loses nothing.
template <typename Rounded>
MXFP4_INLINE Block<16> round_each(const InputBlock& block, Rounded rounded) {
  const Floats floats = rotated_if_asked(block);
  Block<16> operand = {};
#pragma unroll
  for (int pair = 0; pair < BLOCK / 2; ++pair) {
    const int index = pair / 4 * 8 + pair % 2 * 4 + pair % 4 / 2;  // in the decoded order
    const Vector<float, 2> two = {rounded(floats.values[index]), rounded(floats.values[index + 2])};
    operand.words[pair / 4][pair % 4] =
        DECODES_TO_BFLOAT16 ? pick_bytes(Vector<u32, 2>(two), 0x07060302)
                            : __builtin_bit_cast(u32, __builtin_amdgcn_cvt_pkrtz(two.x, two.y));
  }
  return operand;
}

// With the block's scale multiplied back in.
MXFP4_INLINE Block<16> round_to_fp4(const InputBlock& block, Extremes& extremes) {
  const u32 largest = largest_magnitude(block);
  extremes.note(largest);
  const u32 scale = scale_byte<0>(largest);
  const float inverse = power_of_two(254 - scale), factor = __builtin_amdgcn_ldexpf(1, scale - 127);
  return round_each(
      block, [&](float value) { return round_to_format<1>(value * inverse, 1, 6) * factor; });
}

MXFP4_INLINE Block<16> round_to_float8(const InputBlock& block, float factor) {
  return round_each(
      block, [&](float value) { return round_to_format<3>(value * factor, 0x1p-6f, FLOAT8_MAX); });
}

}  // namespace mxfp4::software
