// Where rounded tokens lie in memory between two launches. Each has its blocks, their scale bytes
// if they are FP4, and a float32 scale, which is NaN if the token is not finite. stage.py has the
// sizes.
#pragma once

#include "common.h"

namespace mxfp4 {

constexpr u32 OPERAND_BYTES = BLOCK * OPERAND_BITS / 8;

// For decode.hip: token after token.
struct DecodeRecords {
  static constexpr u32 SCALED_BLOCKS = BLOCKS;
  static constexpr u32 SCALES = BLOCKS * OPERAND_BYTES;
  static constexpr u32 ROW_BYTES = (SCALES + (OPERAND_BITS == 4) * BLOCKS + 4 + 15) / 16 * 16;
  static constexpr u32 GROUP = 1, GROUP_BYTES = ROW_BYTES;

  static MXFP4_INLINE u32 blocks(u32 row) { return row * ROW_BYTES; }
  static MXFP4_INLINE u32 block_scale(u32 row, u32 block) { return blocks(row) + SCALES + block; }
  static MXFP4_INLINE u32 token_scale(u32 row) { return blocks(row + 1) - sizeof(float); }
};

// For gemm.hip: groups of 32 tokens, each with its blocks, then its scale bytes, then its tokens'
// scales. Eight blocks of a group have 256 scale bytes, and word l of them has the four that lane l
// needs. With 16 bits there are no scales, and this is a plain matrix.
template <int ROW_BLOCKS>
struct GemmRecords {
  static constexpr u32 GROUP = 32, CACHE_LINE = 128;
  static constexpr u32 SCALED_BLOCKS = (ROW_BLOCKS + 7) / 8 * 8;  // none of which may be 255, NaN
  static constexpr u32 USED_BYTES = ROW_BLOCKS * OPERAND_BYTES;
  static constexpr u32 ROW_BYTES =
      OPERAND_BITS == 16 ? USED_BYTES : (USED_BYTES + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
  static constexpr u32 SCALES = GROUP * ROW_BYTES;
  static constexpr u32 TOKEN_SCALES = SCALES + (OPERAND_BITS == 4) * GROUP * SCALED_BLOCKS;
  static constexpr u32 GROUP_BYTES = TOKEN_SCALES + (OPERAND_BITS < 16) * GROUP * sizeof(float);

  static MXFP4_INLINE u32 blocks(u32 row) {
    return OPERAND_BITS == 16 ? row * ROW_BYTES : group(row) + row % GROUP * ROW_BYTES;
  }
  static MXFP4_INLINE u32 block_scale(u32 row, u32 block) {
    return group(row) + SCALES + block / 8 * 256 + (block % 2 * GROUP + row % GROUP) * 4 +
           block % 8 / 2;
  }
  static MXFP4_INLINE u32 token_scale(u32 row) {
    return group(row) + TOKEN_SCALES + row % GROUP * sizeof(float);
  }

 private:
  static MXFP4_INLINE u32 group(u32 row) { return row / GROUP * GROUP_BYTES; }
};

}  // namespace mxfp4
