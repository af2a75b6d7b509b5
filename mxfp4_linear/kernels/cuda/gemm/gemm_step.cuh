// Hopper: one step of K on the tensor cores, with the weights decoded in registers as the left
// operand of `wgmma`. It calls the feeder while its instructions run.
#pragma once
#include "feeder.cuh"
#include "output.cuh"
#include "wgmma.cuh"

struct Step {
  WeightRing& weights;
  InputRing& inputs;
  Feeder& feeder;
  u32 levels[QUAD_ROWS];

  __device__ u32 await_inputs() const { return inputs.await_filled(), inputs.address(); }
  // The stage refilled here was drained a step ago, so the wait for it is short.
  __device__ void feed_inputs() const { feeder.feed_inputs(); }
  __device__ void feed_weights() const { feeder.feed_weights(weights); }
};

// x is in its natural order, so every lane takes one byte of each word of a block. One block's
// instructions run while the next is decoded.
template <int COUNT>
__device__ inline void multiply(float (&sums)[TILES][COUNT], const Step& step) {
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
