// Where a lane finds its blocks of x and of the preshuffled weight (see weights/layout.py).
// `first_block` is the same in every lane. Whatever lies past M, N or K loads as zero.
#pragma once

#include "quantize.h"

namespace mxfp4 {

constexpr int COVERED_BLOCKS = SPLITS * WAVES * WAVE_BLOCKS;

class InputReader {
 public:
  MXFP4_INLINE InputReader(const char* x, u32 tokens, const Place& place)
      : window_(x + u64(place.token_group) * TOKENS * TOKEN_BYTES,
                smaller<u32>(tokens - place.token_group * TOKENS, TOKENS) * TOKEN_BYTES),
        token_(place.lane % TOKENS),
        block_(place.lane % TILE / TOKENS * STEP_BLOCKS + place.lane / TILE) {}

  // With fewer tokens than TILE, the spare lanes load the same tokens for the round's later steps.
  MXFP4_INLINE InputBlock load(u32 first_block) const {
    const u32 block = first_block + block_;
    const bool inside = COVERED_BLOCKS == BLOCKS || block < BLOCKS;
    const u32 offset = inside ? token_ * TOKEN_BYTES + block * sizeof(InputBlock) : Window::OUTSIDE;
    InputBlock loaded;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      loaded.words[part] = window_.load_16_bytes(offset + 16 * part);
    }
    return loaded;
  }

 private:
  static constexpr u32 TOKEN_BYTES = K * sizeof(Input);
  Window window_;
  u32 token_, block_;
};

// The scales of rows 16 apart are neighbours, so one load serves two tiles of 16.
constexpr int TILES_A_SCALE_LOAD = TILE == 16 && ROW_TILES > 1 ? 2 : 1;

struct WeightStep {
  Codes codes[ROW_TILES];
  u32 scales[ROW_TILES / TILES_A_SCALE_LOAD];

  MXFP4_INLINE Quantized tile(int index) const {
    return {codes[index], scales[index / TILES_A_SCALE_LOAD] >> 8 * (index % TILES_A_SCALE_LOAD)};
  }
};

class WeightReader {
 public:
  MXFP4_INLINE WeightReader(const char* codes, const char* scales, const Place& place)
      : WeightReader(codes, scales, place.row_group * ROWS, place.lane % TILE, place.lane / TILE) {}

  MXFP4_INLINE WeightStep load(u32 first_block) const {
    const bool inside = COVERED_BLOCKS <= PADDED_BLOCKS || first_block < PADDED_BLOCKS;
    const u32 codes = lane_codes_ + (inside ? code_offset(0, first_block) : Window::OUTSIDE);
    const u32 scales = lane_scales_ + (inside ? scale_offset(0, first_block) : Window::OUTSIDE);
    WeightStep loaded;
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
      loaded.codes[tile] =
          codes_.load_16_bytes<STREAM_WEIGHTS>(codes + code_offset(tile * TILE, 0));
      if (tile % TILES_A_SCALE_LOAD) continue;
      const u32 offset = scales + scale_offset(tile * TILE, 0);
      loaded.scales[tile / TILES_A_SCALE_LOAD] =
          TILES_A_SCALE_LOAD == 2 ? scales_.load<u16>(offset) : scales_.load<u8>(offset);
    }
    return loaded;
  }

 private:
  static constexpr u32 ROW_BYTES = PADDED_BLOCKS * sizeof(Codes);

  // Scales are padded to 256 rows, so only the codes can end inside a group of rows.
  MXFP4_INLINE WeightReader(const char* codes, const char* scales, u32 first_row, u32 row,
                            u32 block)
      : codes_(codes + u64(first_row) * ROW_BYTES,
               (PADDED_N % ROWS ? smaller<u32>(PADDED_N - first_row, ROWS) : ROWS) * ROW_BYTES),
        scales_(scales + u64(first_row / 32) * 32 * PADDED_BLOCKS,
                (ROWS + 31) / 32 * 32 * PADDED_BLOCKS),
        lane_codes_(code_offset(row, block)),
        lane_scales_(scale_offset(first_row % 32 + row, block)) {}

  static MXFP4_INLINE u32 code_offset(u32 row, u32 block) {
    return row / 16 * 16 * ROW_BYTES + block * 256 + row % 16 * 16;
  }

  static MXFP4_INLINE u32 scale_offset(u32 row, u32 block) {
    return row / 32 * 32 * PADDED_BLOCKS + block / 8 * 256 + block % 4 * 64 + row % 16 * 4 +
           block % 8 / 4 * 2 + row % 32 / 16;
  }

  Window codes_, scales_;
  u32 lane_codes_, lane_scales_;
};

}  // namespace mxfp4
