// One wave's share of K: load ahead, round, multiply. Waves do not wait for one another here,
// except to measure whole tokens.
#pragma once

#include "input.h"
#include "matrix.h"
#include "weights.h"

namespace mxfp4 {

constexpr int ROUND_BLOCKS = FOLD * STEP_BLOCKS;
constexpr int WAVE_BLOCKS = ROUNDS * ROUND_BLOCKS;

// Bring the next step's input into the lanes of the real tokens. What the other lanes then hold
// only reaches sums that are never stored.
MXFP4_INLINE u32 from_next_step(u32 value) {
  constexpr int ROTATE_ROW_RIGHT = 0x120, EVERY = 0xf;
  return __builtin_amdgcn_mov_dpp(value, ROTATE_ROW_RIGHT + 16 - TOKENS % 16, EVERY, EVERY, true);
}

MXFP4_INLINE void advance_step(Operand& input) {
#pragma unroll
  for (Words& words : input.words) {
#pragma unroll
    for (int word = 0; word < 4; ++word) words[word] = from_next_step(words[word]);
  }
  if constexpr (OPERAND_BITS == 4) input.scale = from_next_step(input.scale);
}

struct WaveAccumulators {
  Accumulators tiles[TILES];
};

// `Source` is a FreshInput or a StagedInput.
template <typename Source>
class WaveProduct {
 public:
  MXFP4_INLINE WaveProduct(const Source& input, const WeightTensors& up, const WeightTensors& gate,
                           const Place& place)
      : input_(input),
        weights_{{up, place.row_group, place.lane}, {gate, place.row_group, place.lane}},
        first_block_((place.split * WAVES + place.wave) * WAVE_BLOCKS),
        lane_(place.lane) {}

  MXFP4_INLINE WaveAccumulators compute() {
    WaveAccumulators sums = pipelined();
    // Use the sums here. LLVM 20 would move the multiplications past the branch, and spill.
#pragma unroll
    for (const Accumulators& tile : sums.tiles) asm volatile("" : : "v"(tile));
    wait_for_products();
    if constexpr (DECODES_WEIGHTS) {
      sums = __builtin_expect(has_wide_row(), false) ? one_round_at_a_time() : shifted_back(sums);
    }
    if constexpr (INPUT_BITS == 16) return sums;
    // Blocks no larger than 2^-122 are rare enough to pay for a second pass, which keeps the first
    // one free of branches. It adds in the same order, so other tokens keep their bits.
    if (Source::IS_DIRECT &&
        __builtin_expect(lanes_where(input_.extremes().saw_tiny_block()) != 0, false)) {
      sums = one_round_at_a_time();
    }
    if constexpr (INPUT_BITS == 8) {
#pragma unroll
      for (Accumulators& tile : sums.tiles) tile *= mantissa_of(input_.token_scale());
    }
    const u64 non_finite_lanes = lanes_where(input_.extremes().saw_non_finite());
    if (__builtin_expect(non_finite_lanes != 0, false)) poison(sums, non_finite_lanes);
    return sums;
  }

 private:
  using Loaded = typename Source::Loaded;

  struct WeightRound {
    WeightStep steps[FOLD][WEIGHTS];
  };

  // Decoding keeps gfx942's vector unit busy, so there the scalar unit must count the blocks.
  MXFP4_INLINE u32 first_block_of(int round) const {
    return first_block_ + (HAS_FP4 ? round : in_scalar_register(round)) * ROUND_BLOCKS;
  }

  MXFP4_INLINE Loaded load_input(int round) const {
    const Loaded loaded = input_.load(first_block_of(round));
    keep_order();
    return loaded;
  }

  MXFP4_INLINE WeightRound load_weights(int round) const {
    const u32 first_block = first_block_of(round);
    WeightRound loaded;
#pragma unroll
    for (int step = 0; step < FOLD; ++step) {
#pragma unroll
      for (int weight = 0; weight < WEIGHTS; ++weight) {
        loaded.steps[step][weight] = weights_[weight].load(first_block + step * STEP_BLOCKS);
      }
    }
    keep_order();
    return loaded;
  }

  template <bool IS_SECOND_PASS>
  MXFP4_INLINE void consume(const Loaded& loaded, const WeightRound& round,
                            WaveAccumulators& sums) {
    auto input = input_.template round<IS_SECOND_PASS>(loaded);
    if constexpr (OPERAND_BITS == 8) {
      deal_half_blocks(input);
      input.scale = token_exponent_;
    }
#pragma unroll
    for (int step = 0; step < FOLD; ++step) {
      if (step > 0) advance_step(input);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const Quantized weight = round.steps[step][tile / ROW_TILES].tile(tile % ROW_TILES);
        Accumulators& tile_sums = sums.tiles[tile];
        if constexpr (!DECODES_WEIGHTS) {
          tile_sums = multiply_tile(weight, input, tile_sums);
        } else if constexpr (IS_SECOND_PASS) {
          tile_sums = multiply_window_by_window(weight, input, tile_sums, exponent_left());
        } else {
          tile_sums = multiply_tile(windows_[tile].shifted(weight), input, tile_sums);
        }
      }
    }
    keep_order();
  }

  // Fill the ring, and learn what must be known before the first multiplication.
  MXFP4_INLINE void start(Loaded (&inputs)[DEPTH], WeightRound (&weights)[DEPTH]) {
    // While the first weights travel, the input's part of the ring serves to walk over all of K.
    constexpr bool WALKS = Source::MEASURES && !Source::HOLDS_ALL;
    u32 ranges[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES && DECODES_WEIGHTS; ++tile) {
      ranges[tile] = weights_[tile / ROW_TILES].load_range(tile % ROW_TILES);
    }
#pragma unroll
    for (int slot = 0; slot < DEPTH; ++slot) {
      if constexpr (!WALKS) inputs[slot] = load_input(slot);  // first: loads return in order
      weights[slot] = load_weights(slot);
    }
    if constexpr (!HAS_FP4) software::fill_tables();
    input_.measure(inputs);
#pragma unroll
    for (int slot = 0; slot < DEPTH && WALKS; ++slot) inputs[slot] = load_input(slot);
#pragma unroll
    for (int tile = 0; tile < TILES && DECODES_WEIGHTS; ++tile) {
      windows_[tile] = ScaleWindow::of_row(ranges[tile]);
      widest_range_ = larger(widest_range_, ranges[tile]);
    }
    if constexpr (INPUT_BITS == 8) {
      token_exponent_ = in_vector_register(exponent_of(input_.token_scale()));
    }
  }

  // Of the token's scale, where no matrix instruction applies it.
  MXFP4_INLINE int exponent_left() const { return INPUT_BITS == 8 ? token_exponent_ - 127 : 0; }

  // DEPTH rounds are in flight, in a ring of registers. A short K unrolls completely.
  MXFP4_INLINE WaveAccumulators pipelined() {
    constexpr int LOOPED_ROUNDS = (ROUNDS - DEPTH) / DEPTH * DEPTH;
    WaveAccumulators sums = {};
    Loaded inputs[DEPTH];
    WeightRound weights[DEPTH];
    start(inputs, weights);
    const auto turn = [&](int slot, int round, bool refills) {
      consume<false>(inputs[slot], weights[slot], sums);
      if (!refills) return;
      inputs[slot] = load_input(round + DEPTH);
      weights[slot] = load_weights(round + DEPTH);
    };
    const int first = HAS_FP4 || !LOOPED_ROUNDS ? 0 : in_scalar_register(0);
#pragma nounroll
    for (int round = first; round < LOOPED_ROUNDS; round += DEPTH) {
#pragma unroll
      for (int slot = 0; slot < DEPTH; ++slot) turn(slot, round + slot, true);
    }
#pragma unroll
    for (int round = LOOPED_ROUNDS; round < ROUNDS; ++round) {
      turn(round % DEPTH, round, round + DEPTH < ROUNDS);
    }
    return sums;
  }

  MXFP4_INLINE WaveAccumulators one_round_at_a_time() {
    asm volatile("" ::: "memory");  // Load again, or the first pass would hold on to its registers.
    WaveAccumulators sums = {};
#pragma nounroll
    for (int round = 0; round < ROUNDS; ++round) {
      const Loaded loaded = load_input(round);
      consume<true>(loaded, load_weights(round), sums);
    }
    return sums;
  }

  MXFP4_INLINE bool has_wide_row() const {
    return lanes_where(!ScaleWindow::holds_row(widest_range_)) != 0;
  }

  MXFP4_INLINE WaveAccumulators shifted_back(WaveAccumulators sums) const {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      sums.tiles[tile] = windows_[tile].shifted_back(sums.tiles[tile], lane_, exponent_left());
    }
    return sums;
  }

  // A NaN or an Inf anywhere in a token makes all of its outputs NaN.
  MXFP4_INLINE void poison(WaveAccumulators& sums, u64 non_finite_lanes) const {
    constexpr u64 LANES_OF_FIRST_TOKEN = ~0ull / ((1ull << TOKENS) - 1);
    const bool is_poisoned = non_finite_lanes >> lane_ % TOKENS & LANES_OF_FIRST_TOKEN;
#pragma unroll
    for (Accumulators& tile : sums.tiles) tile += is_poisoned ? __builtin_nanf("") : 0.0f;
  }

  Source input_;
  const WeightReader weights_[2];
  const u32 first_block_, lane_;
  ScaleWindow windows_[TILES];
  u32 widest_range_ = 0, token_exponent_ = 0;
};

}  // namespace mxfp4
