// From E2M1 codes and scale bytes to tensor-core operands.
//
// A row is decoded relative to its top scale, so that it fits the operand type, and the epilogue
// multiplies its sums by 2^row_exponent. Rows that still do not fit are left to repair.cuh.
#pragma once
#include "ptx.cuh"

constexpr bool IS_FLOAT8 = OPERAND_TYPE == Type::float8;
constexpr bool IS_FLOAT16 = OPERAND_TYPE == Type::float16;

// Whether a token's blocks can lie too far apart for the operand type, which is then E5M2.
constexpr bool MAY_BE_WIDE = IS_FLOAT8 && ROUNDING == Rounding::mxfp4;

// The widest ScaleSpread (weights/packed.py) that the operand type holds exactly.
constexpr int WIDEST_SPREAD = IS_FLOAT8 ? 0 : IS_FLOAT16 ? 1 : 2;

// Whether the epilogue multiplies each token's sums by a scale of its own.
constexpr bool SCALES_TOKENS = IS_FLOAT8 || ROUNDING == Rounding::float8;
// bfloat16 holds small rows as they are. But under a token's scale their sums could underflow.
constexpr int LOWEST_ANCHOR = SCALES_TOKENS || IS_FLOAT16 ? 0 : 128;

// A block's level is its scale byte plus the row's offset. For 16-bit types it is the exponent
// field of the block's multiplier, and for float8 an index into the table of magnitudes.
constexpr int TOP_LEVEL = IS_FLOAT8 ? 15 : IS_FLOAT16 ? 30 : 254;

__device__ inline int row_exponent(int top_scale) {
  if (IS_FLOAT8) return top_scale - 127 - 6;
  return max(top_scale, LOWEST_ANCHOR) - 128;
}

__device__ inline int level_offset(int top_scale) {
  return TOP_LEVEL - max(top_scale, LOWEST_ANCHOR);
}

// The clamp acts only on blocks of zeros, whose scale is arbitrary, and on rows that do not fit.
__device__ inline u32 block_level(int scale, int offset) {
  return max(min(scale + offset, TOP_LEVEL), 0);
}

// ---- 16-bit operands
//
// A code's sign goes to the float's sign, and its other three bits straddle the end of the
// exponent:
//
//   code  s e e m     bfloat16  s 000000ee m000000     float16  s 000ee m000000000
//
// That is the code's value times 2^-126 or 2^-14, subnormals included. One multiplication scales
// it.

constexpr int MAGNITUDE_SHIFT = IS_FLOAT16 ? 9 : 6;
constexpr u32 MAGNITUDE_BITS = 0x00070007u << MAGNITUDE_SHIFT;
constexpr u32 SIGN_BITS = 0x80008000u;

__device__ inline u32 pair_multiplier(u32 level) {
  return level * (0x00020002u << MAGNITUDE_SHIFT);
}

// Decodes codes `index` and `index + 4` of a word. This order is the cheapest, and suits a kernel
// that can shuffle x to match. Two pairs share the work of moving signs away from magnitudes: they
// lie DISTANCE codes apart, so that neither's sign lands on the other's magnitude.
__device__ inline u32 decode_strided_pair(u32 word, int index, u32 multiplier) {
  constexpr int DISTANCE = IS_FLOAT16 ? 2 : 1;
  const int upper = index | DISTANCE, shift = MAGNITUDE_SHIFT - 4 * upper;
  const u32 both = pick_bits(SIGN_BITS | SIGN_BITS >> 4 * DISTANCE, word << (12 - 4 * upper),
                             shift < 0 ? word >> -shift : word << shift);
  const u32 pair = both << 4 * (upper - index) & (SIGN_BITS | MAGNITUDE_BITS);
  return multiply_pair<OPERAND_TYPE>(pair, multiplier);
}

// Decodes the two neighbouring codes of one byte of a word, for x in its natural order.
__device__ inline u32 decode_adjacent_pair(u32 word, int byte, u32 multiplier) {
  const u32 codes = pick_bytes(word, 0, 0x4440 + byte);
  const u32 magnitudes = codes * (0x1001u << MAGNITUDE_SHIFT) & MAGNITUDE_BITS;
  const u32 signs = codes * (0x1001u << 12) & SIGN_BITS;
  return multiply_pair<OPERAND_TYPE>(magnitudes | signs, multiplier);
}

// ---- float8 operands: the magnitudes of a level, as eight E4M3 bytes, are a table for `prmt`.

using MagnitudeTable = uint2[16];

// The block must synchronize before it reads the table.
__device__ inline void fill_magnitude_table(MagnitudeTable& table) {
  if (!IS_FLOAT8 || threadIdx.x > TOP_LEVEL) return;
  const float unit = power_of_two(threadIdx.x - TOP_LEVEL + 6);
  const auto pair = [unit](float low, float high) -> u32 {
    return round_pair_to_e4m3(low * unit, high * unit);
  };
  table[threadIdx.x] = {pair(0, 0.5f) | pair(1, 1.5f) << 16, pair(2, 3) | pair(4, 6) << 16};
}

// Decodes the eight codes of a word, in order.
__device__ inline uint2 decode_float8(u32 word, uint2 magnitudes) {
  const u32 indices = word & 0x77777777u, even_signs = word << 4;
  // A shift by 16, on the multiplier. All else here competes for the integer unit.
  const u32 upper_indices = __dp2a_lo(indices, 0x0100u, 0u);
  return {pick_bytes(magnitudes.x, magnitudes.y, indices) |
              pick_bytes(even_signs, word, 0x5140) & 0x80808080u,
          pick_bytes(magnitudes.x, magnitudes.y, upper_indices) |
              pick_bytes(even_signs, word, 0x7362) & 0x80808080u};
}
