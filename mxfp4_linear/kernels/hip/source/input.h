// From x in memory to the operand of a matrix instruction: residual, norm, rotation and rounding.
// `first_block` is the same in every lane. Whatever lies past M or K loads as zero.
#pragma once

#include "round.h"

namespace mxfp4 {

constexpr bool DYNAMIC_SCALE = INPUT_BITS == 8 && !STATIC_SCALE;

// A wave loads one block in each lane, of COUNT tokens. With fewer tokens than TILE, the spare
// lanes take the same tokens for the round's later steps. With experts, `tokens` counts pairs, and
// each lane gathers the row of its own.
template <int COUNT>
class TokenLanes {
 public:
  static constexpr int WAVE_WIDTH = LANES / COUNT;  // in blocks

  MXFP4_INLINE TokenLanes(u32 tokens, const Place& place)
      : first_token_(ROUTED ? 0 : place.token_group * COUNT),
        tokens_(ROUTED ? tokens / PAIRS_A_ROW : smaller<u32>(tokens - first_token_, COUNT)),
        token_(ROUTED ? place.pair / PAIRS_A_ROW : place.lane % COUNT),
        block_(place.lane % TILE / COUNT * STEP_BLOCKS + place.lane / TILE) {}

  MXFP4_INLINE Window window(const char* tensor, u32 token_bytes) const {
    return {tensor + u64(first_token_) * token_bytes, tokens_ * token_bytes};
  }

  MXFP4_INLINE u32 token() const { return token_; }
  MXFP4_INLINE u32 block(u32 first_block) const { return first_block + block_; }

  template <bool MAY_PASS_K = COVERED_BLOCKS != BLOCKS>
  MXFP4_INLINE u32 offset(u32 first_block, u32 token_bytes, u32 block_bytes) const {
    const u32 index = block(first_block);
    const bool inside = !MAY_PASS_K || index < BLOCKS;
    const u32 offset = token_ * token_bytes + index * block_bytes;
    return inside ? offset : Window::OUTSIDE;
  }

 private:
  u32 first_token_, tokens_, token_, block_;
};

// Combine the values of all the workgroup's lanes that have one token. Each gets the same bits.
template <int COUNT, typename Value, typename Combine>
MXFP4_INLINE Value across_token(Value value, const Place& place, Combine combine) {
  __attribute__((shared)) Value of_waves[WAVES][COUNT];  // one for each caller's `Combine`
#pragma unroll
  for (int distance = COUNT; distance < LANES; distance *= 2) {
    value = combine(value, from_lane(place.lane ^ distance, value));
  }
  if (place.lane < COUNT) of_waves[place.wave][place.lane] = value;
  workgroup_barrier();
  value = of_waves[0][place.lane % COUNT];
#pragma unroll
  for (int wave = 1; wave < WAVES; ++wave) {
    value = combine(value, of_waves[wave][place.lane % COUNT]);
  }
  return value;
}

// x as the caller gave it. A wave has registers for HELD loads.
template <int COUNT, int HELD>
class FreshInput {
  using Lanes = TokenLanes<COUNT>;
  static constexpr int TRIP_BLOCKS = WAVES * HELD * Lanes::WAVE_WIDTH;

 public:
  struct Loaded {
    InputBlock x, residual, norm_weight;
    bool is_summed, is_normalized;  // what a pass has already done to x; known when compiling
  };

  // No block can be rounded before the workgroup has seen the whole token.
  static constexpr bool MEASURES = NORM || DYNAMIC_SCALE;
  static constexpr bool HOLDS_ALL = TRIP_BLOCKS >= BLOCKS;
  static constexpr bool IS_DIRECT = ROUNDS_DIRECTLY;

  MXFP4_INLINE FreshInput(const char* x, const Extras& extras, u32 tokens, const Place& place)
      : place_(place),
        extras_(extras),
        lanes_(tokens, place),
        x_(lanes_.window(x, TOKEN_BYTES)),
        residual_(lanes_.window(extras.residual, TOKEN_BYTES)),
        new_residual_(lanes_.window(extras.new_residual, TOKEN_BYTES)),
        norm_weight_(extras.norm_weight, TOKEN_BYTES),
        router_weight_(WEIGHS_INPUT ? float(extras.top_k_weights[smaller(place.pair, tokens - 1)])
                                    : 1) {}

  MXFP4_INLINE Loaded load(u32 first_block) const {
    Loaded loaded = {x_.load_block<16>(offset(first_block))};
    if constexpr (RESIDUAL) loaded.residual = residual_.load_block<16>(offset(first_block));
    if constexpr (NORM) {
      loaded.norm_weight = norm_weight_.load_block<16>(lanes_.block(first_block) * BLOCK_BYTES);
    }
    return loaded;
  }

  MXFP4_INLINE void load_trip(Loaded (&held)[HELD], u32 trip) const {
#pragma unroll
    for (int slot = 0; slot < HELD; ++slot) held[slot] = load(first_block(trip, slot));
    keep_order();
  }

  // Walk over all of K. With HOLDS_ALL, `held` must be the only trip, and nothing is loaded.
  template <typename Visit>
  MXFP4_INLINE void for_each_block(Loaded (&held)[HELD], Visit visit) const {
#pragma nounroll
    for (u32 trip = 0; trip * TRIP_BLOCKS < BLOCKS; ++trip) {
      if constexpr (!HOLDS_ALL) load_trip(held, trip);
#pragma unroll
      for (int slot = 0; slot < HELD; ++slot) {
        visit(held[slot], first_block(trip, slot));
        keep_order();
      }
    }
  }

  MXFP4_INLINE void measure(Loaded (&held)[HELD]) {
    if constexpr (NORM) inverse_rms_ = 1 / __builtin_sqrtf(sum_squares(held) / K + extras_.epsilon);
    if constexpr (INPUT_BITS == 8) {
      scale_ = STATIC_SCALE ? TokenScale::fixed(extras_.input_scale[place_.expert])
                            : TokenScale(find_largest(held));
    }
  }

  // Unless EXACT, blocks that `extremes()` calls tiny may come out wrong.
  template <bool EXACT>
  MXFP4_INLINE Operand round(const Loaded& loaded) {
    return round_block<EXACT>(normalized(loaded), scale_, extremes_);
  }

  MXFP4_INLINE void share_largest() {
    extremes_.note(across_token<COUNT>(extremes_.largest(), place_,
                                       [](u32 a, u32 b) { return larger(a, b); }));
  }

  MXFP4_INLINE float token_scale() const { return scale_.value(); }
  MXFP4_INLINE const Extremes& extremes() const { return extremes_; }

 private:
  static constexpr u32 BLOCK_BYTES = BLOCK * sizeof(Input), TOKEN_BYTES = K * sizeof(Input);

  MXFP4_INLINE u32 first_block(u32 trip, int slot) const {
    return trip * TRIP_BLOCKS + (place_.wave * HELD + slot) * Lanes::WAVE_WIDTH;
  }

  MXFP4_INLINE u32 offset(u32 first_block) const {
    constexpr bool MAY_PASS_K =
        COVERED_BLOCKS != BLOCKS || ((MEASURES || STAGED) && BLOCKS % TRIP_BLOCKS);
    return lanes_.template offset<MAY_PASS_K>(first_block, TOKEN_BYTES, BLOCK_BYTES);
  }

  static MXFP4_INLINE InputBlock with_residual(const Loaded& loaded) {
    if (!RESIDUAL || loaded.is_summed) return loaded.x;
    const Floats x = floats_of(loaded.x), residual = floats_of(loaded.residual);
    return block_of([&](int index) {
      Vector<float, 2> sum = x.pair(index) + residual.pair(index);
      if constexpr (IS_BFLOAT16) asm("" : "+v"(sum));  // or LLVM adds and rounds them one by one
      return sum;
    });
  }

  MXFP4_INLINE InputBlock normalized(const Loaded& loaded) const {
    if (!(NORM || WEIGHS_INPUT) || loaded.is_normalized) return loaded.x;
    if constexpr (WEIGHS_INPUT) {
      const Floats x = floats_of(loaded.x);
      return block_of([&](int index) { return x.pair(index) * router_weight_; });
    }
    const Floats x = floats_of(with_residual(loaded)), weight = floats_of(loaded.norm_weight);
    return block_of([&](int index) { return x.pair(index) * inverse_rms_ * weight.pair(index); });
  }

  // Or the compiler would hold a pass's floats for the next one, in twice the registers.
  static MXFP4_INLINE InputBlock kept_packed(InputBlock block) {
#pragma unroll
    for (Words& words : block.words) asm("" : "+v"(words));
    return block;
  }

  // One workgroup of each group of tokens also writes the new residual.
  MXFP4_INLINE float sum_squares(Loaded (&held)[HELD]) const {
    float total = 0;
    for_each_block(held, [&](Loaded& loaded, u32 first_block) {
      const InputBlock block = with_residual(loaded);
      if (RESIDUAL && place_.row_group == 0 && place_.split == 0) {
        new_residual_.store_block(offset(first_block), block);
      }
      const Floats floats = floats_of(block);
      Vector<float, 2> squares = {};
#pragma unroll
      for (int index = 0; index < BLOCK / 2; ++index) {
        squares = __builtin_elementwise_fma(floats.pair(index), floats.pair(index), squares);
      }
      total += squares.x + squares.y;
      loaded.x = kept_packed(block);
      loaded.is_summed = true;
    });
    return across_token<COUNT>(total, place_, [](float a, float b) { return a + b; });
  }

  MXFP4_INLINE float find_largest(Loaded (&held)[HELD]) {
    for_each_block(held, [&](Loaded& loaded, u32) {
      if constexpr (NORM || WEIGHS_INPUT) loaded.x = kept_packed(normalized(loaded));
      loaded.is_normalized = true;
      extremes_.note(largest_magnitude(loaded.x));
    });
    share_largest();
    return __builtin_bit_cast(float, extremes_.largest());
  }

  const Place& place_;
  const Extras& extras_;
  Lanes lanes_;
  Window x_, residual_, new_residual_, norm_weight_;
  float router_weight_, inverse_rms_ = 1;
  TokenScale scale_;
  Extremes extremes_;
};

}  // namespace mxfp4
