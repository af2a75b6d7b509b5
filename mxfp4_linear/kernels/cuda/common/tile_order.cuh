// The order in which the persistent kernels take a dense call's tiles: in bands of tokens, so that
// the tiles in progress share their data in L2.
#pragma once
#include "tiling.cuh"

struct TileWalk {
  int first_token, first_row;

  __device__ bool is_live() const { return band_start >= 0; }
  __device__ void stop() { band_start = -1; }
  __device__ int tokens(const Call& call) const {
    return min(call.tile_tokens, call.tokens - first_token);
  }

  // gemm.cu's tensor cores wait for this, so it avoids dividing by a variable where it can.
  __device__ void skip(const Call& call, u32 tiles) {
    constexpr int BAND = 1024 / TOKENS;
    const int token_tiles = u32(call.tokens + TOKENS - 1) / TOKENS;
    const int row_tiles = ceil_div(call.n, OUTPUT_ROWS);
#pragma unroll 1
    for (place += tiles; place >= BAND * row_tiles; place -= BAND * row_tiles) band_start += BAND;
    const int width = min(BAND, token_tiles - band_start);
    const u32 row_tile = width == BAND ? place / BAND : place / max(width, 1);
    first_token = (band_start + place - row_tile * width) * call.tile_tokens;
    first_row = row_tile * OUTPUT_ROWS;
    if (int(place) >= width * row_tiles) stop();
  }

 private:
  int band_start = 0;  // the band's first tile of tokens
  u32 place = 0;       // the tile's number within the band
};
