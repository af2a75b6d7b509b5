// Hopper: one step of K on the tensor cores, with the weights decoded in registers as the left
// operand of `wgmma`. Each function calls the feeder while its instructions run.
#pragma once
#include "output.cuh"
#include "tile_scheduler.cuh"
#include "wgmma.cuh"

using GemmTurns = Turns<IS_FLOAT8 && WARPS == 8 && K_WARPS == 1 && (TILES * TOKENS > 128)>;

struct Step {
  WeightRing& weights;
  InputRing& inputs;
  Feeder& feeder;
  const GemmTurns& turns;
  u32 levels[QUAD_ROWS];

  __device__ u32 await_inputs() const { return inputs.await_filled(), inputs.address(); }
  // The stage refilled here was drained a step ago, so the wait for it is short.
  __device__ void feed_inputs() const { feeder.feed_inputs(); }
  __device__ void feed_weights() const { feeder.feed_weights(weights); }
};

// x is in its natural order, so every lane takes one byte of each word of a block. One block's
// instructions run while the next is decoded.
template <int COUNT>
__device__ inline void multiply_16_bits(float (&sums)[TILES][COUNT], const Step& step) {
  const u32 stage = step.await_inputs();
  uint4 codes[2][QUAD_ROWS];
  u32 multipliers[2][QUAD_ROWS];
  const auto load_block = [&](int block) {
#pragma unroll
    for (int row = 0; row < QUAD_ROWS; ++row) {
      codes[block % 2][row] = step.weights.codes(row, block);
      multipliers[block % 2][row] =
          __shfl_sync(ALL_LANES, pair_multiplier(step.levels[row]), block, 4);
    }
  };
  load_block(0);
#pragma unroll
  for (int block = 0; block < 4; ++block) {
    if (block < 3) load_block(block + 1);
    u32 fragments[2][TILES][4];
#pragma unroll
    for (int row = 0; row < QUAD_ROWS; ++row) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        fragments[word / 2][row / 2][word % 2 * 2 + row % 2] = decode_adjacent_pair(
            word_of(codes[block % 2][row], word), lane_in_quad(), multipliers[block % 2][row]);
      }
    }
    add_block(sums, fragments, stage, block);
    if (block == 1) step.feed_inputs();
  }
  step.feed_weights();
  await_sums(sums);
  step.inputs.release();
}

template <int COUNT>
__device__ inline void multiply_float8(float (&sums)[TILES][COUNT], const Step& step,
                                       const uint2* magnitude_table) {
  uint4 codes[QUAD_ROWS];
  uint2 magnitudes[QUAD_ROWS];
#pragma unroll
  for (int row = 0; row < QUAD_ROWS; ++row) {
    codes[row] = step.weights.codes(row);
    magnitudes[row] = magnitude_table[step.levels[row]];
  }
  u32 fragments[TILES][4][4];
  const auto decode_tile = [&](int tile) {
    decode_float8_tile(fragments[tile], codes + tile * 2, magnitudes + tile * 2);
  };
  const u32 stage = step.await_inputs();
  decode_tile(0);
  constexpr int SPANS = TOKENS / SPAN;
#pragma unroll
  for (int unit = 0; unit < TILES * SPANS; ++unit) {
    const int tile = unit / SPANS, span = unit % SPANS;
    float step_sums[SPAN / 2];
    start_float8_step(step_sums, fragments[tile], stage, span * SPAN, step.turns);
    if (tile + 1 < TILES && span == 0) decode_tile(tile + 1);
    if (unit == 0) step.feed_weights();
    if (unit == TILES * SPANS - 1) step.feed_inputs();
    await_wgmmas<0>();
    if (unit == TILES * SPANS - 1) step.inputs.release();
    promote(sums[tile] + span * SPAN / 2, step_sums);
  }
}

template <int COUNT>
__device__ inline void multiply(float (&sums)[TILES][COUNT], const Step& step,
                                const uint2* magnitude_table) {
  if constexpr (IS_FLOAT8) {
    multiply_float8(sums, step, magnitude_table);
  } else {
    multiply_16_bits(sums, step);
  }
}
