// Bring a token to what the weights multiply: residual, norm, rotation and the scheme's rounding.
// format.py defines each step, and this keeps its order of operations.
#pragma once

#include "multiply.h"

constexpr int BLOCK_VECTORS = BLOCK / LANES;
typedef Floats Block[BLOCK_VECTORS];

struct Token {
  const char* x;
  const char* residual;
  char* new_residual;
  const char* norm_weight;
  float epsilon;
  const float* router_weight;  // multiplies the input, if there is one
  const float* static_scale;
};

struct TokenTerms {
  float scale;    // of its sums. NaN if the token holds a NaN or an Inf
  bool has_tiny;  // a value so small that its products could underflow
};

constexpr int32_t TINY_BITS = (127 - 70) << 23;

template <int DISTANCE>
INLINE void butterflies(Block& values) {
  if constexpr (DISTANCE < LANES) {
#define UPPER_SIGN(lane) lane& DISTANCE ? SIGN : 0
    for (Floats& each : values) {
      each = exchanged<DISTANCE>(each) + Floats(Words(each) ^ Words{EACH_LANE(UPPER_SIGN)});
    }
  } else {
    for (int index = 0; index < BLOCK_VECTORS; ++index) {
      if (index & DISTANCE / LANES) continue;
      const Floats low = values[index], high = values[index + DISTANCE / LANES];
      values[index] = low + high, values[index + DISTANCE / LANES] = low - high;
    }
  }
  if constexpr (2 * DISTANCE < BLOCK) butterflies<2 * DISTANCE>(values);
}

INLINE Ints largest_bits(const Block& values, Ints result = Ints{}) {
  for (Floats each : values) result = at_least(result, magnitude_bits(each));
  return result;
}

INLINE void round_to_mxfp4(Block& values) {
  constexpr int32_t SATURATING_BITS = 0x7F600000, CARRY = 0x200000;
  const int32_t top = largest(largest_bits(values));
  const int32_t byte = top >= SATURATING_BITS ? 252 : at_least(((top + CARRY) >> 23) - 2, 0);
  const Floats scale = Floats(splat(at_least(byte << 23, 1 << 22)));
  const Floats inverse = Floats(splat((254 - byte) << 23));
  for (Floats& each : values) each = round_to_format(each * inverse, 1, 1, 6) * scale;
}

// Returns the factor of the RMSNorm.
inline float add_residual_and_measure(const Token& token, Dtype dtype, int64_t k) {
  Doubles squares = {};
  for (int64_t index = 0; index < k; index += LANES) {
    Floats values = load(dtype, token.x, index);
    if (token.residual) {
      values = round_to(dtype, values + load(dtype, token.residual, index));
      store(dtype, token.new_residual, index, values);
    }
    squares += __builtin_convertvector(values * values, Doubles);
  }
  double total = 0;
  for (int lane = 0; lane < LANES; ++lane) total += squares[lane];
  return 1 / __builtin_sqrtf(float(total / k) + token.epsilon);
}

template <class Format>
TokenTerms stage(const Token& token, Dtype dtype, int64_t k, int input_bits, bool rotate,
                 Staged<Format> staged, int64_t row) {
  const char* x = token.residual ? token.new_residual : token.x;
  const float inverse_rms = token.norm_weight ? add_residual_and_measure(token, dtype, k) : 1;
  const auto load_block = [&](int64_t block, Block& values) {
    for (int part = 0; part < BLOCK_VECTORS; ++part) {
      const int64_t index = block * BLOCK + part * LANES;
      Floats each = load(dtype, x, index);
      if (token.norm_weight) each = each * inverse_rms * load(dtype, token.norm_weight, index);
      if (token.router_weight) each *= *token.router_weight;
      values[part] = token.norm_weight || token.router_weight ? round_to(dtype, each) : each;
    }
    if (!rotate) return;
    butterflies<1>(values);
    for (Floats& each : values) {
      each *= 0.17677669529663687f;
      if (input_bits == 16) each = round_to(dtype, each);
    }
  };

  Block values;
  Ints tops = {}, is_tiny = {};
  float top = 448;
  if (input_bits == 8 && token.static_scale) {
    top = 448 * *token.static_scale;
  } else if (input_bits == 8) {
    for (int64_t block = 0; block < k / BLOCK; ++block) {
      load_block(block, values);
      tops = largest_bits(values, tops);
    }
    top = Floats(splat(largest(tops)))[0];
  }
  top = at_least(top, 0x1p-100f);
  for (int64_t block = 0; block < k / BLOCK; ++block) {
    load_block(block, values);
    tops = largest_bits(values, tops);
    if (input_bits == 4) round_to_mxfp4(values);
    for (Floats& each : values) {
      if (input_bits == 8) each = round_to_format(each * (448 / top), 3, 0x1p-6f, 448);
      is_tiny |= (magnitude_bits(each) > 0) & (magnitude_bits(each) < TINY_BITS);
    }
    Format::pack(staged.at(row, block), values);
  }
  return {largest(tops) < INFINITY_BITS ? top / 448 : __builtin_nanf(""), largest(-is_tiny) > 0};
}
