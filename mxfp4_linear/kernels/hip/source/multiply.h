// One wave's share of K: load ahead, quantize, multiply. Waves do not wait for one another here.
#pragma once

#include "operands.h"

namespace mxfp4 {

// The weight is the left operand, so a lane's sums are consecutive outputs of its own token.
struct WaveSums {
  Sums tiles[ROW_TILES];
};

struct Round {
  InputBlock input;
  WeightStep steps[FOLD];
};

// The builtins take operands wide enough for FP8, and FP4 uses the lower half.
MXFP4_INLINE Vector<int, 8> widen(Codes codes) {
  return Vector<int, 8>(__builtin_shufflevector(codes, codes, 0, 1, 2, 3, -1, -1, -1, -1));
}

// Scales go in the lowest byte. The instruction can select another, but LLVM 20 drops that choice.
template <typename Tile>
MXFP4_INLINE Tile multiply_tile(const Quantized& weight, const Quantized& input, Tile sums) {
  constexpr int FP4 = 4;
  const auto left = widen(weight.codes), right = widen(input.codes);
  if constexpr (sizeof(Tile) == sizeof(Vector<float, 4>)) {
    return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(left, right, sums, FP4, FP4, 0,
                                                            weight.scale, 0, input.scale);
  } else {
    return __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(left, right, sums, FP4, FP4, 0,
                                                           weight.scale, 0, input.scale);
  }
}

// Bring the next step's input into the lanes of the real tokens. What the other lanes then hold
// only reaches sums that are never stored.
MXFP4_INLINE u32 from_next_step(u32 value) {
  constexpr int ROTATE_ROW_RIGHT = 0x120, EVERY = 0xf;
  return __builtin_amdgcn_mov_dpp(value, ROTATE_ROW_RIGHT + 16 - TOKENS % 16, EVERY, EVERY, true);
}

MXFP4_INLINE void multiply_round(const Round& round, Quantized input, WaveSums& sums) {
#pragma unroll
  for (int step = 0; step < FOLD; ++step) {
    if (step > 0) {
#pragma unroll
      for (int word = 0; word < 4; ++word) input.codes[word] = from_next_step(input.codes[word]);
      input.scale = from_next_step(input.scale);
    }
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
      sums.tiles[tile] = multiply_tile(round.steps[step].tile(tile), input, sums.tiles[tile]);
    }
  }
}

class WaveProduct {
 public:
  MXFP4_INLINE WaveProduct(const InputReader& input, const WeightReader& weight, const Place& place)
      : input_(input),
        weight_(weight),
        first_block_((place.split * WAVES + place.wave) * WAVE_BLOCKS),
        lane_(place.lane) {}

  MXFP4_INLINE WaveSums compute() {
    WaveSums sums = pipelined();
    // Use the sums here. LLVM 20 would move the multiplications past the branch, and spill.
#pragma unroll
    for (const Sums& tile : sums.tiles) asm volatile("" : : "v"(tile));
    // Blocks no larger than 2^-122 are rare enough to pay for a second pass, which keeps the first
    // one free of branches. It adds in the same order, so other tokens keep their bits.
    if (DIRECT && __builtin_expect(lanes_where(extremes_.saw_tiny_block()) != 0, false)) {
      sums = one_round_at_a_time();
    }
    const u64 non_finite_lanes = lanes_where(extremes_.saw_non_finite());
    if (__builtin_expect(non_finite_lanes != 0, false)) poison(sums, non_finite_lanes);
    return sums;
  }

 private:
  static constexpr bool DIRECT = IS_BFLOAT16 && !ROTATE;

  MXFP4_INLINE Round load(int round) const {
    const u32 first_block = first_block_ + round * ROUND_BLOCKS;
    Round loaded;
    loaded.input = input_.load(first_block);  // first, because loads return in order
    keep_order();
#pragma unroll
    for (int step = 0; step < FOLD; ++step) {
      loaded.steps[step] = weight_.load(first_block + step * STEP_BLOCKS);
    }
    keep_order();
    return loaded;
  }

  MXFP4_INLINE void consume(const Round& round, WaveSums& sums) {
    const auto quantized = DIRECT ? quantize_directly(round.input, extremes_)
                                  : quantize_through_floats(round.input, extremes_);
    multiply_round(round, quantized, sums);
    keep_order();
  }

  // DEPTH rounds are in flight, in a ring of registers. A short K unrolls completely.
  MXFP4_INLINE WaveSums pipelined() {
    constexpr int LOOPED_ROUNDS = (ROUNDS - DEPTH) / DEPTH * DEPTH;
    WaveSums sums = {};
    Round ring[DEPTH];
#pragma unroll
    for (int slot = 0; slot < DEPTH; ++slot) ring[slot] = load(slot);
#pragma nounroll
    for (int round = 0; round < LOOPED_ROUNDS; round += DEPTH) {
#pragma unroll
      for (int slot = 0; slot < DEPTH; ++slot) {
        consume(ring[slot], sums);
        ring[slot] = load(round + slot + DEPTH);
      }
    }
#pragma unroll
    for (int round = LOOPED_ROUNDS; round < ROUNDS; ++round) {
      consume(ring[round % DEPTH], sums);
      if (round + DEPTH < ROUNDS) ring[round % DEPTH] = load(round + DEPTH);
    }
    return sums;
  }

  MXFP4_INLINE WaveSums one_round_at_a_time() {
    asm volatile("" ::: "memory");  // Load again, or the first pass would hold on to its registers.
    WaveSums sums = {};
#pragma nounroll
    for (int round = 0; round < ROUNDS; ++round) {
      const Round loaded = load(round);
      multiply_round(loaded, quantize_through_floats(loaded.input, extremes_), sums);
    }
    return sums;
  }

  // A NaN or an Inf anywhere in a token makes all of its outputs NaN.
  MXFP4_INLINE void poison(WaveSums& sums, u64 non_finite_lanes) const {
    constexpr u64 LANES_OF_FIRST_TOKEN = ~0ull / ((1ull << TOKENS) - 1);
    const bool is_poisoned = non_finite_lanes >> lane_ % TOKENS & LANES_OF_FIRST_TOKEN;
#pragma unroll
    for (Sums& tile : sums.tiles) tile += is_poisoned ? __builtin_nanf("") : 0.0f;
  }

  const InputReader& input_;
  const WeightReader& weight_;
  const u32 first_block_, lane_;
  Extremes extremes_;
};

}  // namespace mxfp4
