// stream.cu's main loop: a chunk of K on the tensor cores, with the weights decoded in registers as
// the left operand of `wgmma`. Each lane of a quad decodes a whole block, with one scale.
//
// Setting: WORDS, the float8 instructions that start together, of a step's four.
#pragma once
#include "output_box.cuh"

// Hopper's FP8 instructions keep 14 bits of their accumulator, and cut each product to that grid.
// Where products share a sign, the cuts add up: to 0.4% over 768 of them, and 5% over 4096. So
// after this many chunks the accumulators are added in float32, and start again from zero.
constexpr int RUN_CHUNKS = 3;

class Multiplier {
 public:
  __device__ Multiplier(SharedMemory& shared, int warp)
      : shared(shared),
        inputs(shared.input_barriers),
        weights(shared.weight_barriers),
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

  // The sums start at zero.
  template <int COUNT>
  __device__ void multiply(float (&sums)[TILES][COUNT], int chunks) {
    if constexpr (FEW_TOKENS) {
      multiply_few_tokens(sums[0], chunks);
    } else if constexpr (IS_FLOAT8) {
      multiply_in_runs(sums[0], chunks);
    } else {
#pragma unroll 1
      do {
        multiply_16_bits(sums);
      } while (--chunks);
    }
  }

 private:
  // A quad's other rows lie at constant distances from its first.
  __device__ static constexpr int distance(int row) {
    return GATED ? row % 2 * OUTPUT_ROWS + row / 2 * 8 : row * 8;
  }

  __device__ uint4 codes(u32 stage, int step, int row) const {
    const u32 lower_eight = distance(row) % 16 / 8;
    const u8* start = shared.weights[stage].codes + (first_codes ^ lower_eight * 16);
    return *reinterpret_cast<const uint4*>(start + distance(row) / 16 * K_WARPS * 2048 +
                                           lower_eight * 128 + step * 1024);
  }

  __device__ int scale(u32 stage, int step, int row) const {
    const int apart = distance(row);
    const u8* start = shared.weights[stage].scales[apart / 32] + first_scale;
    return start[apart % 16 * 4 + apart / 16 % 2 + step * 2];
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
    weights.await_filled();
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      uint4 words[QUAD_ROWS];
      u32 multipliers[QUAD_ROWS];
#pragma unroll
      for (int row = 0; row < QUAD_ROWS; ++row) {
        words[row] = codes(weights.stage, step, row);
        multipliers[row] =
            pair_multiplier(block_level(scale(weights.stage, step, row), offsets[row]));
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

  // Where memory is the limit, what counts is to hand each stage back at once. No kernel has this
  // loop beside the next, since the two together spill.
  template <int COUNT>
  __device__ void multiply_few_tokens(float (&sums)[COUNT], int chunks) {
    float run[COUNT] = {};
#pragma unroll 1
    for (int in_run = 0; chunks > 0; --chunks) {
      weights.await_filled();
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        Float8Pipeline loaded;
        load_step(loaded, weights.stage, step, [] {});
        u32 fragments[4][4];
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          decode_float8_word(fragments[word], loaded.words, loaded.magnitudes, word);
        }
        if (step == 1) inputs_in_use = inputs.drained(), inputs.advance();
        const u32 stage = await_inputs();
        begin_wgmmas();
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          wgmma(run, fragments[word], stage_slice(stage, word), in_run + step + word > 0);
        }
        commit_wgmmas();
      }
      release_weights();
      await_wgmmas<0>();
      arrive(inputs_in_use), inputs.release();
      pin(run);
      if (++in_run < RUN_CHUNKS && chunks > 1) continue;
      in_run = 0;
#pragma unroll
      for (int index = 0; index < COUNT; ++index) sums[index] += run[index];
    }
  }

  // With more tokens the loop is a software pipeline, since a warp stalls while it starts
  // instructions, and shared memory is slow beside them. One group of instructions runs, the next
  // is decoded, and the step after that is loaded.
  struct Float8Pipeline {
    u32 fragments[WORDS][4];
    uint4 words[2];
    uint2 magnitudes[2];
  };

  // `meanwhile` runs while the scales are on their way.
  template <class Meanwhile>
  __device__ void load_step(Float8Pipeline& next, u32 stage, int step, Meanwhile meanwhile,
                            bool wanted = true) const {
    int scales[2] = {};
    if (wanted) scales[0] = scale(stage, step, 0), scales[1] = scale(stage, step, 1);
    meanwhile();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (wanted) next.words[row] = codes(stage, step, row);
      next.magnitudes[row] = shared.magnitude_table[block_level(scales[row], offsets[row])];
    }
  }

  // `first` counts a chunk's eight words. Past a segment's last chunk it decodes stale ones, since
  // the compiler serializes instructions whose operands depend on a branch.
  __device__ void decode_group(Float8Pipeline& next, int first, bool is_last_chunk) const {
    const auto decode = [&] {
#pragma unroll
      for (int index = 0; index < WORDS; ++index) {
        decode_float8_word(next.fragments[index], next.words, next.magnitudes, first % 4 + index);
      }
    };
    if (first + WORDS == 4)
      return load_step(next, weights.stage, 1, decode, first || !is_last_chunk);
    if (first + WORDS < 8) return decode();
    Pipeline<DEPTH> source = weights;
    if (!is_last_chunk) source.advance();
    source.await_filled();
    load_step(next, source.stage, 0, decode);
  }

  // Leaves its last group running, and the next chunk's first decoded.
  template <int COUNT>
  __device__ void start_chunk(float (&run)[COUNT], Float8Pipeline& next, bool continues,
                              bool is_last) {
    u32 stage;
#pragma unroll
    for (int first = 0; first < 8; first += WORDS) {
      if (first % 4 == 0) stage = await_inputs();
      begin_wgmmas();
#pragma unroll
      for (int word = first; word < first + WORDS; ++word) {
        wgmma(run, next.fragments[word - first], stage_slice(stage, word % 4), continues || word);
      }
      commit_wgmmas();
      if (first + WORDS == 8) release_weights();
      await_wgmmas<1>();
      if (first % 4 == 0) {
        if (continues || first) arrive(inputs_in_use);
        inputs_in_use = inputs.drained();
        inputs.advance();
      }
      decode_group(next, (first + WORDS) % 8, is_last);
    }
  }

  template <int COUNT>
  __device__ void multiply_in_runs(float (&run)[COUNT], int chunks) {
    float earlier[COUNT] = {};
    Float8Pipeline next;
    weights.await_filled();
    load_step(next, weights.stage, 0, [] {});
    decode_group(next, 0, false);
#pragma unroll 1
    do {
      // Unrolled: the compiler would reserve, in all of the kernel, the registers of instructions
      // that run across the end of a loop.
#pragma unroll
      for (int chunk = 0; chunk < RUN_CHUNKS; ++chunk) {
        start_chunk(run, next, chunk > 0, --chunks == 0);
        if (chunks == 0 || chunk == RUN_CHUNKS - 1) {
          await_wgmmas<0>();
          break;
        }
      }
      arrive(inputs_in_use);
      pin(run);
#pragma unroll
      for (int index = 0; index < COUNT; ++index) pin(earlier[index] += run[index]);
    } while (chunks);
#pragma unroll
    for (int index = 0; index < COUNT; ++index) run[index] = earlier[index];
  }

  const SharedMemory& shared;
  Pipeline<STAGES> inputs;
  Pipeline<DEPTH> weights;
  u32 inputs_in_use;  // the barrier of the stage that running instructions still read
  const int team;
  u32 first_codes, first_scale;
  int offsets[QUAD_ROWS];
};
