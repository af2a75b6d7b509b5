// The main loop: one wave's rows of the weight times all of the workgroup's tokens.
//
// A ring of DEPTH stages holds the input in LDS and the weights in registers. While a wave
// multiplies one stage, it loads the stage DEPTH - 1 further on, a load or two after each matrix
// instruction. Fragments come from LDS in batches, one batch ahead and across the stages' ends:
//
//   LDS reads   | 1 | 2 | 3 | wait, barrier, 0 of the next stage |
//   multiplies  | 0 | 1 | 2 |                3                   |
//   loads       |-----------|
#pragma once

#include "gemm_input.h"
#include "matrix.h"
#include "weights.h"

namespace mxfp4 {

// What a tile of tokens gets from one wave: up's tiles of rows, and then the gate's.
struct TokenTile {
  Accumulators tiles[TILES];
};

class MainLoop {
  static constexpr int FRAGMENTS = PARTS * TOKEN_TILES;
  static constexpr int BATCH = FRAGMENTS < 8 ? FRAGMENTS / 2 : 4, BATCHES = FRAGMENTS / BATCH;
  // A stage of eight blocks takes its scales as whole words.
  static constexpr bool HAS_SCALE_WORDS = STAGE_BLOCKS == 8;
  static constexpr int SCALE_LOADS = HAS_SCALE_WORDS ? 2 : STAGE_STEPS;
  static constexpr int LOADS = InputRing::LOADS + TILES * (SCALE_LOADS + STAGE_STEPS);
  static constexpr int AHEAD = DEPTH - 1;
  // The stages that lie within K in every split. The loop loads no others, and the rest is
  // unrolled.
  static constexpr int INNER_STAGES = BLOCKS / STAGE_BLOCKS - (SPLITS - 1) * STAGES;
  static constexpr int LOOPED_STAGES =
      INNER_STAGES > AHEAD ? (INNER_STAGES - AHEAD) / DEPTH * DEPTH : 0;

 public:
  MXFP4_INLINE MainLoop(const InputRing& ring, const WeightReader (&weights)[2], const Place& place)
      : ring_(ring),
        weights_(weights),
        first_stage_(place.split * STAGES),
        scale_shift_(HAS_SCALE_WORDS ? place.lane % TILE / 16 * 8 : 0) {}

  MXFP4_INLINE void start() {
    unrolled<(STAGES < AHEAD ? STAGES : AHEAD)>([&](auto stage) MXFP4_LAMBDA {
      constexpr int STAGE = stage.value;
      load<STAGE, 0, LOADS, STAGE >= INNER_STAGES>(first_block_of(STAGE));
    });
  }

  // `windows` are for decoded weights, and `token_scales` for FP8.
  MXFP4_INLINE void run(TokenTile (&sums)[TOKEN_TILES], const ScaleWindow (&windows)[TILES],
                        const float (&token_scales)[TOKEN_TILES]) {
#pragma unroll
    for (int tile = 0; tile < TOKEN_TILES && OPERAND_BITS == 8; ++tile) {
      input_scales_[tile] = in_vector_register(exponent_of(token_scales[tile]));
    }
    pin(sums);  // or the loop would carry them in other registers
    enter<0>();
    if constexpr (LOOPED_STAGES > 0) {
      u32 first = in_scalar_register(0);  // so that a single trip is compiled like many
#pragma nounroll
      do {
        unrolled<DEPTH>([&](auto slot) MXFP4_LAMBDA {
          multiply<slot.value, LOOPED_STAGES - DEPTH + slot.value>(first + slot.value, sums,
                                                                   windows);
        });
      } while ((first += DEPTH) < LOOPED_STAGES);
    }
    unrolled<STAGES, LOOPED_STAGES>([&](auto stage) MXFP4_LAMBDA {
      multiply<stage.value % DEPTH, stage.value>(stage.value, sums, windows);
    });
    wait_for_products();
    pin(sums);
  }

 private:
  struct WeightStage {
    Words codes[STAGE_STEPS][TILES];
    u32 scales[SCALE_LOADS][TILES];
  };

  // Hidden, so that the loads of a stage share one address and differ in their constant offsets.
  MXFP4_INLINE u32 first_block_of(u32 stage) const {
    return (first_stage_ + in_scalar_register(stage)) * STAGE_BLOCKS;
  }

  // Issue some of a stage's loads. The input's come first, and the last is one of codes.
  template <int SLOT, int FIRST, int END, bool MAY_PASS_K>
  MXFP4_INLINE void load(u32 block) {
    unrolled<END, FIRST>([&](auto load) MXFP4_LAMBDA {
      constexpr int INDEX = load.value - InputRing::LOADS;
      if constexpr (INDEX < 0) {
        ring_.load<SLOT, load.value, MAY_PASS_K>(block);
        if constexpr (INDEX == -1) keep_memory_order();
      } else {
        constexpr int PIECE = INDEX / TILES, OWN_TILE = INDEX % TILES, ROW = OWN_TILE % ROW_TILES;
        const WeightReader& reader = weights_[OWN_TILE / ROW_TILES];
        const auto start = reader.at<MAY_PASS_K, HAS_SCALE_WORDS>(block).moved(ROW * TILE, 0);
        const WeightReader::Cursor cursor = {in_vector_register(start.codes),
                                             in_vector_register(start.scales)};
        if constexpr (PIECE < SCALE_LOADS) {
          const auto piece = cursor.moved(0, PIECE * STEP_BLOCKS);
          held_[SLOT].scales[PIECE][OWN_TILE] =
              HAS_SCALE_WORDS ? reader.load_scales<u32>(piece) : reader.load_scales<u8>(piece);
        } else {
          constexpr int STEP = PIECE - SCALE_LOADS;
          held_[SLOT].codes[STEP][OWN_TILE] =
              reader.load_codes(cursor.moved(0, STEP * STEP_BLOCKS));
        }
      }
      keep_order();
    });
  }

  static MXFP4_INLINE void keep_memory_order() { asm volatile("" ::: "memory"); }

  // Holds a matrix instruction to its place among the loads, and its sums to their registers.
  static MXFP4_INLINE void pin(Accumulators& total) {
    if constexpr (WAVES_A_SIMD == 1) {
      asm volatile("" : "+a"(total));
    } else {
      asm volatile("" : "+v"(total));
    }
  }

  static MXFP4_INLINE void pin(TokenTile (&sums)[TOKEN_TILES]) {
#pragma unroll
    for (int tile = 0; tile < TOKEN_TILES * TILES; ++tile)
      pin(sums[tile / TILES].tiles[tile % TILES]);
  }

  // One wait for a whole batch, where the compiler would wait for each fragment.
  static MXFP4_INLINE void wait_for_lds() {
    constexpr int ONLY_LGKMCNT = 0xc07f;
    __builtin_amdgcn_s_waitcnt(ONLY_LGKMCNT);
    keep_order();
  }

  // Loads return in order. So using the stage's last one makes the compiler wait for all of them,
  // those to LDS too, and for no later one. After the barrier the previous slot is free.
  template <int SLOT>
  MXFP4_INLINE void enter() {
    asm volatile("" : : "v"(held_[SLOT].codes[STAGE_STEPS - 1][TILES - 1]) : "memory");
    wait_for_lds();
    __builtin_amdgcn_s_barrier();
    keep_memory_order();
    read<SLOT>(0);
  }

  template <int SLOT>
  MXFP4_INLINE void read(int batch) {
#pragma unroll
    for (int index = 0; index < BATCH; ++index) {
      const int fragment = batch * BATCH + index;
      next_[index] = ring_.read<SLOT>(fragment / TOKEN_TILES, fragment % TOKEN_TILES);
    }
    keep_order();
  }

  // `stage` is at most LATEST.
  template <int SLOT, int LATEST>
  MXFP4_INLINE void multiply(u32 stage, TokenTile (&sums)[TOKEN_TILES],
                             const ScaleWindow (&windows)[TILES]) {
    Fragment current[BATCH];
    Words decoded[TILES];
    const u32 loaded_block = first_block_of(stage + AHEAD);
    unrolled<FRAGMENTS>([&](auto fragment) MXFP4_LAMBDA {
      constexpr int INDEX = fragment.value, PART = INDEX / TOKEN_TILES, TOKEN = INDEX % TOKEN_TILES;
      constexpr int NEXT_BATCH = INDEX / BATCH + 1, LOADING = FRAGMENTS - BATCH;
      if constexpr (INDEX % BATCH == 0) {
#pragma unroll
        for (int index = 0; index < BATCH; ++index) current[index] = next_[index];
        if constexpr (NEXT_BATCH < BATCHES) {
          wait_for_lds();
          read<SLOT>(NEXT_BATCH);
        } else if constexpr (LATEST + 1 < STAGES) {
          enter<(SLOT + 1) % DEPTH>();
        }
      }
      Fragment& input = current[INDEX % BATCH];
      if constexpr (OPERAND_BITS == 4 && PART == 0) input_scales_[TOKEN] = input.scale;
      if constexpr (!DECODES_WEIGHTS) input.scale = input_scales_[TOKEN];
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        Accumulators& total = sums[TOKEN].tiles[tile];
        total = product<PART, TOKEN == 0>(held_[SLOT], tile, windows[tile], decoded[tile], input,
                                          total);
        pin(total);
      }
      keep_order();
      if constexpr (LATEST + AHEAD < STAGES && INDEX < LOADING) {
        load<(SLOT + AHEAD) % DEPTH, INDEX * LOADS / LOADING, (INDEX + 1) * LOADS / LOADING,
             LATEST + AHEAD >= INNER_STAGES>(loaded_block);
      }
    });
  }

  // Weights are decoded for the first tile of tokens, and serve the others too.
  template <int PART, bool IS_FIRST>
  MXFP4_INLINE Accumulators product(const WeightStage& held, int tile, const ScaleWindow& window,
                                    Words& decoded, const Fragment& input,
                                    Accumulators total) const {
    constexpr int STEP = PART / STEP_PARTS, BYTE = HAS_SCALE_WORDS ? STEP / 2 * 2 : 0;
    const Words codes = held.codes[STEP][tile];
    const u32 scales = held.scales[STEP % SCALE_LOADS][tile] >> scale_shift_;
    if constexpr (DECODES_WEIGHTS) {
      const float scale = power_of_two(window.shifted({{}, scales >> 8 * BYTE}).scale);
      if constexpr (IS_FIRST) decoded = decode_word(codes[PART % STEP_PARTS], scale);
      return multiply_words(decoded, input.words[0], total);
    } else {
      return multiply_tile<BYTE, (OPERAND_BITS == 4 ? PART : 0)>({{codes}, scales}, input, total);
    }
  }

  const InputRing& ring_;
  const WeightReader (&weights_)[2];
  const u32 first_stage_, scale_shift_;
  WeightStage held_[DEPTH];
  Fragment next_[BATCH];
  u32 input_scales_[TOKEN_TILES];
};

// For a wave with a row whose scales fit no one window: one tile of tokens again, with no pipeline.
MXFP4_INLINE TokenTile multiply_wide_rows(const char* base, u32 row,
                                          const WeightReader (&weights)[2], const Place& place) {
  const Window records(base, Window::OUTSIDE);
  TokenTile sums = {};
#pragma nounroll
  for (u32 step = 0; step < STAGES * STAGE_STEPS; ++step) {
    const u32 first_block = (place.split * STAGES * STAGE_STEPS + step) * STEP_BLOCKS;
    const u32 block = smaller<u32>(first_block + place.lane / TILE, BLOCKS - 1);
    const InputBlock input =
        records.load_block<16>(InputRecords::blocks(row) + block * OPERAND_BYTES);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const Quantized weight = weights[tile / ROW_TILES].load(first_block).tile(tile % ROW_TILES);
      sums.tiles[tile] = multiply_window_by_window(weight, input, sums.tiles[tile]);
    }
  }
  return sums;
}

}  // namespace mxfp4
