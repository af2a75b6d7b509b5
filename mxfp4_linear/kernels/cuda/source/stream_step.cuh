// stream.cu's main loop: a chunk of K on the tensor cores, with the weights decoded in registers as
// the left operand of `wgmma`. Each lane of a quad decodes a whole block, with one scale.
#pragma once
#include "stream_producer.cuh"

// Where one of a quad's rows lies in a stage. A tile's two fragment rows are eight apart, or else
// the same row of the weight and the gate, so that the activation needs no other thread.
__device__ inline u32 stage_row(int warp, int row_in_quad) {
  const u32 tile = warp % ROW_WARPS * TILES + row_in_quad / 2, half = row_in_quad % 2;
  return (GATED ? half * OUTPUT_ROWS + tile * 8 : tile * 16 + half * 8) + quad_id();
}

class Multiplier {
 public:
  __device__ Multiplier(SharedMemory& shared, int warp)
      : shared(shared),
        inputs(shared.input_barriers),
        weights(shared.weight_barriers),
        turns(warp),
        team(K_WARPS == 1 ? 0 : warp / ROW_WARPS) {
    const u32 row = stage_row(warp, 0), line = lane_in_quad() * 2 + row / 8 % 2;
    first_codes =
        kept_in_register((row / 16 * K_WARPS + team) * 2048 + line * 128 + (row % 8 ^ line) * 16);
    first_scale = kept_in_register((row / 32 * K_WARPS + team) * SCALE_TILE_BYTES +
                                   lane_in_quad() * 64 + row % 16 * 4 + row / 16 % 2);
  }

  __device__ void start_tile(const TileHeader& header, int warp) {
#pragma unroll
    for (int row = 0; row < QUAD_ROWS; ++row) {
      offsets[row] = level_offset(header.top_scales[stage_row(warp, row)]);
    }
  }

  template <int COUNT>
  __device__ void add_chunk(float (&sums)[TILES][COUNT]) {
    weights.await_filled();
    if constexpr (IS_FLOAT8) {
      multiply_float8(sums);
    } else {
      multiply_16_bits(sums);
    }
  }

 private:
  // A quad's other rows lie at constant distances from its first.
  __device__ static constexpr int distance(int row) {
    return GATED ? row % 2 * OUTPUT_ROWS + row / 2 * 8 : row * 8;
  }

  __device__ uint4 codes(int step, int row) const {
    const u32 lower_eight = distance(row) % 16 / 8;
    const u8* start = shared.weights[weights.stage].codes + (first_codes ^ lower_eight * 16);
    return *reinterpret_cast<const uint4*>(start + distance(row) / 16 * K_WARPS * 2048 +
                                           lower_eight * 128 + step * 1024);
  }

  __device__ u32 level(int step, int row) const {
    const int apart = distance(row);
    const u8* start = shared.weights[weights.stage].scales[apart / 32] + first_scale;
    return block_level(start[apart % 16 * 4 + apart / 16 % 2 + step * 2], offsets[row]);
  }

  __device__ u32 await_inputs() const {
    inputs.await_filled();
    return descriptor_address(shared_address(shared.inputs[0][team])) +
           inputs.stage * (K_WARPS * STAGE_BYTES / 16);
  }

  // Only after a `wgmma` has taken what was read. A barrier does not wait for loads in flight, and
  // behind the tensor cores' traffic they can be slower than the next copy.
  __device__ void release_weights() { weights.release_as_lane(); }

  // One word's instructions run while the next is decoded.
  template <int COUNT>
  __device__ void multiply_16_bits(float (&sums)[TILES][COUNT]) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      uint4 words[QUAD_ROWS];
      u32 multipliers[QUAD_ROWS];
#pragma unroll
      for (int row = 0; row < QUAD_ROWS; ++row) {
        words[row] = codes(step, row);
        multipliers[row] = pair_multiplier(level(step, row));
      }
      Pipeline<STAGES> previous = inputs;
      if (step == 1) inputs.advance();
      const u32 stage = await_inputs();
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        u32 fragments[2][TILES][4];
#pragma unroll
        for (int row = 0; row < QUAD_ROWS; ++row) {
          decode_strided_word(fragments, row, word_of(words[row], word), multipliers[row]);
        }
        add_block(sums, fragments, stage, word);
        if (step == 1 && word == 0) previous.release(), release_weights();
      }
    }
    await_sums(sums);
    inputs.release();
  }

  // A unit is one step of one tile.
  template <int COUNT>
  __device__ void multiply_float8(float (&sums)[TILES][COUNT]) {
    constexpr int UNITS = 2 * TILES, SPANS = ceil_div(2 * COUNT, SPAN);
    u32 fragments[UNITS][4][4];
    const auto decode = [&](int unit) {
      const int step = unit / TILES, row = unit % TILES * 2;
      const uint4 words[2] = {codes(step, row), codes(step, row + 1)};
      const uint2 magnitudes[2] = {shared.magnitude_table[level(step, row)],
                                   shared.magnitude_table[level(step, row + 1)]};
      decode_float8_tile(fragments[unit], words, magnitudes);
    };
    u32 stage;
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      if (unit == 0 || !DECODES_AHEAD) decode(unit);
      if (unit % TILES == 0) stage = await_inputs();
#pragma unroll
      for (int span = 0; span < SPANS; ++span) {
        float step_sums[COUNT / SPANS];
        start_float8_step(step_sums, fragments[unit], stage, span * 2 * COUNT / SPANS, turns);
        if (span == 0 && unit == UNITS - 1) release_weights();
        if (DECODES_AHEAD && span == 0 && unit + 1 < UNITS) decode(unit + 1);
        await_wgmmas<0>();
        if (span == SPANS - 1 && unit % TILES == TILES - 1) inputs.release();
        promote(sums[unit % TILES] + span * COUNT / SPANS, step_sums);
      }
    }
  }

  const SharedMemory& shared;
  Pipeline<STAGES> inputs;
  Pipeline<DEPTH> weights;
  const Turns<IS_FLOAT8 && WARPS == 8 && TILES == 2 && (TOKENS > 64)> turns;
  const int team;
  u32 first_codes, first_scale;
  int offsets[QUAD_ROWS];
};
