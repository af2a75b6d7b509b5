// One block of 32 activations in one thread: rotate and round it exactly as format.py does.
#pragma once
#include "ptx.cuh"

constexpr int SATURATING_SCALE = 252;
constexpr int NON_FINITE_SCALE = 255;

struct ActivationBlock {
  float values[BLOCK];

  // A block is four parts of 16 bytes.
  __device__ void set_part(int part, uint4 bits) {
    const u32 pairs[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      values[part * 8 + pair * 2] = widen<INPUT_TYPE>(pairs[pair]);
      values[part * 8 + pair * 2 + 1] = widen<INPUT_TYPE>(pairs[pair] >> 16);
    }
  }

  // Blocks past the end of K are zero.
  __device__ void load(const Call& call, int token, int block) {
    const uint4* parts = reinterpret_cast<const uint4*>(call.x + u64(token) * call.k) + block * 4;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      set_part(part, block * BLOCK < call.k ? parts[part] : uint4{});
    }
  }

  // Turns the block into what the scheme multiplies, but for w4a16's rounding to INPUT_TYPE.
  // Returns w4a4's scale byte, or -1 for a block of zeros.
  __device__ int apply_scheme() {
    if (ROTATE) rotate();
    return QUANTIZE ? round_to_mxfp4() : 0;
  }

 private:
  __device__ void rotate() {
#pragma unroll
    for (int distance = 1; distance < BLOCK; distance *= 2) {
#pragma unroll
      for (int low = 0; low < BLOCK; ++low) {
        if (low & distance) continue;
        const float first = values[low], second = values[low + distance];
        values[low] = first + second;
        values[low + distance] = first - second;
      }
    }
#pragma unroll
    for (int index = 0; index < BLOCK; ++index) {
      values[index] = __fmul_rn(values[index], 0.17677669529663687f);  // 32^-0.5
    }
  }

  __device__ int round_to_mxfp4() {
    float largest = 0;
#pragma unroll
    for (int index = 0; index < BLOCK; ++index) largest = max_or_nan(largest, fabsf(values[index]));
    const u32 bits = __float_as_uint(largest);
    // The `even` rule: adding this carries into the exponent when the mantissa is 1.75 or more.
    const int scale = min(max(int((bits + 0x200000) >> 23) - 2, 0), SATURATING_SCALE);
    // Otherwise every scaled magnitude is below 7, and rounds to 6 at most.
    if (scale == SATURATING_SCALE) clamp(6 * power_of_two(SATURATING_SCALE - 127));
    const bool is_finite = bits < 0x7F800000;
    round_to_grid(power_of_two(127 - scale),
                  is_finite ? power_of_two(scale - 127) : not_a_number());
    return !is_finite ? NON_FINITE_SCALE : bits ? scale : -1;
  }

  __device__ void clamp(float limit) {
#pragma unroll
    for (int index = 0; index < BLOCK; ++index) {
      values[index] = fminf(fmaxf(values[index], -limit), limit);
    }
  }

  __device__ void round_to_grid(float inverse_scale, float scale) {
    // Adding 1.5 * 2^22 times the binade leaves one mantissa bit, and the adder rounds to even.
    constexpr float SHIFTER = 6291456.0f;
#pragma unroll
    for (int index = 0; index < BLOCK; ++index) {
      const float scaled = values[index] * inverse_scale;
      const float binade = fmaxf(__uint_as_float(__float_as_uint(scaled) & 0x7F800000), 1.0f);
      values[index] = __fmaf_rn(binade, -SHIFTER, __fmaf_rn(binade, SHIFTER, scaled)) * scale;
    }
  }
};
