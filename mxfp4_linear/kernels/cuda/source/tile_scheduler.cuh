// The tile scheduler of gemm.cu: which tiles and steps a team of warps takes, and the requests that
// run ahead of it.
#pragma once
#include "input_ring.cuh"
#include "weight_ring.cuh"

// The steps of K that a team of warps sums.
struct StepRange {
  int first, end;

  __device__ StepRange(const Call& call, int team)
      : first((blockIdx.x % SPLITS * K_WARPS + team) * call.split_steps),
        end(min(first + call.split_steps, call.steps())) {}
};

// A team's walk through its block's tiles, and through their steps. Tiles are numbered in bands of
// tokens, so that those in progress share their data in L2.
struct Cursor {
  const StepRange range;
  int step, first_token, first_row;

  __device__ Cursor(const Call& call, StepRange range) : range(range) {
    skip(call, blockIdx.x / SPLITS);
  }

  __device__ bool is_live() const { return band_start >= 0; }

  __device__ int tokens(const Call& call) const {
    return min(call.tile_tokens, call.tokens - first_token);
  }

  __device__ int tiles_left(const Call& call) const {
    int count = 0;
    for (Cursor ahead = *this; ahead.is_live(); ahead.next_tile(call)) ++count;
    return count;
  }

  // Returns whether that was the last step of a tile.
  __device__ bool advance(const Call& call) {
    if (++step != range.end) return false;
    next_tile(call);
    return true;
  }

  __device__ void next_tile(const Call& call) {
    if (DIVIDES_K) {
      band_start = -1;
    } else if (is_live()) {
      skip(call, gridDim.x);
    }
  }

 private:
  // The tensor cores wait for this, so it avoids dividing by a variable where it can.
  __device__ void skip(const Call& call, u32 tiles) {
    constexpr int BAND = 1024 / TOKENS;
    const int token_tiles = u32(call.tokens + TOKENS - 1) / TOKENS;
    const int row_tiles = ceil_div(call.n, OUTPUT_ROWS);
#pragma unroll 1
    for (place += tiles; place >= BAND * row_tiles; place -= BAND * row_tiles) band_start += BAND;
    const int width = min(BAND, token_tiles - band_start);
    const u32 row_tile = width == BAND ? place / BAND : place / max(width, 1);
    step = range.first;
    first_token = (band_start + place - row_tile * width) * call.tile_tokens;
    first_row = row_tile * OUTPUT_ROWS;
    if (int(place) >= width * row_tiles) band_start = -1;
  }

  int band_start = 0;  // the band's first tile of tokens
  u32 place = 0;       // the tile's number within the band
};

// Keeps the warp's ring of weights and the team's ring of x full.
class Feeder {
 public:
  __device__ Feeder(const Call& call, const TensorMap& map, const InputRing& input_ring,
                    const Cursor& start, int warp_row)
      : call(call),
        map(map),
        input_ring(input_ring),
        warp_row(warp_row),
        weights(start),
        inputs(start),
        source(call, weights.first_row + warp_row) {}

  __device__ void prefetch_weights() const {
    source.prefetch(weights.step, min(call.prefetch_steps, weights.range.end - weights.step));
  }

  __device__ void feed_weights(WeightRing& ring) {
    ring.request(source, weights.step, weights.is_live());
    if (weights.advance(call) && !DIVIDES_K)
      source = WeightSource(call, weights.first_row + warp_row);
  }

  __device__ void feed_inputs() {
    if (warp_row != 0 || !inputs.is_live()) return;
    input_ring.await_drained();
    input_ring.request(map, inputs.first_token, call.tile_tokens, inputs.step);
    input_ring.advance();
    inputs.advance(call);
  }

 private:
  const Call& call;
  const TensorMap& map;
  InputRing input_ring;
  const int warp_row;
  Cursor weights, inputs;
  WeightSource source;
};
