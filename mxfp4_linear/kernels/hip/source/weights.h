// Where a lane finds its blocks of the preshuffled weights (see weights/layout.py).
// `first_block` is the same in every lane. Whatever lies past N or K loads as zero.
#pragma once

#include "common.h"

namespace mxfp4 {

constexpr int ROW_TILES = ROWS / TILE;  // of one wave
constexpr int TILES = WEIGHTS * ROW_TILES;

// The scales of rows 16 apart are neighbours, so one load serves two tiles of 16.
constexpr int TILES_A_SCALE_LOAD = TILE == 16 && ROW_TILES > 1 ? 2 : 1;

struct WeightStep {
  Words codes[ROW_TILES];
  u32 scales[ROW_TILES / TILES_A_SCALE_LOAD];

  MXFP4_INLINE Quantized tile(int index) const {
    return {{codes[index]}, scales[index / TILES_A_SCALE_LOAD] >> 8 * (index % TILES_A_SCALE_LOAD)};
  }
};

class WeightReader {
 public:
  MXFP4_INLINE WeightReader(const WeightTensors& weight, u32 row_group, u32 lane)
      : WeightReader(weight, row_group * ROWS, lane % TILE, lane / TILE) {}

  MXFP4_INLINE WeightStep load(u32 first_block) const {
    const Cursor cursor = at<(COVERED_BLOCKS > PADDED_BLOCKS)>(first_block);
    WeightStep loaded;
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
      loaded.codes[tile] = load_codes(cursor.moved(tile * TILE, 0));
      if (tile % TILES_A_SCALE_LOAD) continue;
      loaded.scales[tile / TILES_A_SCALE_LOAD] =
          TILES_A_SCALE_LOAD == 2 ? load_scales<u16>(cursor.moved(tile * TILE, 0))
                                  : load_scales<u8>(cursor.moved(tile * TILE, 0));
    }
    return loaded;
  }

  // The offsets of a lane's block. It can move by whole tiles of rows, and within a tile of scales.
  struct Cursor {
    u32 codes, scales;

    MXFP4_INLINE Cursor moved(u32 rows, u32 blocks) const {
      return {codes + code_offset(rows, blocks), scales + scale_offset(rows, blocks)};
    }
  };

  // A whole word of scales also has that of the block four further on, and those of the row 16
  // away.
  template <bool MAY_PASS_K, bool WHOLE_WORDS = false>
  MXFP4_INLINE Cursor at(u32 first_block) const {
    const bool inside = !MAY_PASS_K || first_block < PADDED_BLOCKS;
    const u32 lane_scales = WHOLE_WORDS ? lane_scales_ & ~3u : lane_scales_;
    return {lane_codes_ + (inside ? code_offset(0, first_block) : Window::OUTSIDE),
            lane_scales + (inside ? scale_offset(0, first_block) : Window::OUTSIDE)};
  }

  MXFP4_INLINE Words load_codes(Cursor cursor) const {
    return codes_.load_16_bytes<STREAM_WEIGHTS>(cursor.codes);
  }

  template <typename Bytes>
  MXFP4_INLINE u32 load_scales(Cursor cursor) const {
    return scales_.load<Bytes>(cursor.scales);
  }

  // The top scale byte of this lane's row of a tile, and above it the row's ScaleSpread.
  MXFP4_INLINE u32 load_range(int tile) const {
    return ranges_.load<u16>(lane_range_ + tile * TILE * sizeof(u16));
  }

 private:
  static constexpr u32 ROW_BYTES = PADDED_BLOCKS * sizeof(Words);

  // The scales of a gate, which is half of a tensor, end with its codes.
  MXFP4_INLINE WeightReader(const WeightTensors& weight, u32 first_row, u32 row, u32 block)
      : codes_(weight.codes + u64(first_row) * ROW_BYTES, rows_from(first_row) * ROW_BYTES),
        scales_(weight.scales + u64(first_row / 32) * 32 * PADDED_BLOCKS,
                larger<u32>(rows_from(first_row), 32) * PADDED_BLOCKS),
        ranges_(weight.row_ranges, PADDED_N * sizeof(u16)),
        lane_codes_(code_offset(row, block)),
        lane_scales_(scale_offset(first_row % 32 + row, block)),
        lane_range_((first_row + row) * sizeof(u16)) {}

  static MXFP4_INLINE u32 rows_from(u32 first_row) {
    return PADDED_N % ROWS ? smaller<u32>(PADDED_N - first_row, ROWS) : ROWS;
  }

  static MXFP4_INLINE u32 code_offset(u32 row, u32 block) {
    return row / 16 * 16 * ROW_BYTES + block * 256 + row % 16 * 16;
  }

  static MXFP4_INLINE u32 scale_offset(u32 row, u32 block) {
    return row / 32 * 32 * PADDED_BLOCKS + block / 8 * 256 + block % 4 * 64 + row % 16 * 4 +
           block % 8 / 4 * 2 + row % 32 / 16;
  }

  Window codes_, scales_, ranges_;
  u32 lane_codes_, lane_scales_, lane_range_;
};

}  // namespace mxfp4
