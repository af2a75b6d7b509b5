// One block of 32 activations in one thread: rotate and round it exactly as format.py does.
#pragma once
#include "ptx.cuh"

constexpr int SATURATING_SCALE = 252;
constexpr int NON_FINITE_SCALE = 255;

// A block of INPUT_TYPE as it lies in memory: four parts of 16 bytes.
//
// Where nothing is done by block, a thread may take the same part of a step's four blocks instead
// (ACROSS), so that each load of a quad is of whole sectors.
struct PackedBlock {
  uint4 parts[4];

  // From a row of K columns, which is zero past its end.
  template <bool ACROSS>
  __device__ static PackedBlock load(const u16* row, int k, int index) {
    PackedBlock block = {};
    for_each_part<ACROSS>(reinterpret_cast<const uint4*>(row), k, index,
                          [&](int part, const uint4& bits) { block.parts[part] = bits; });
    return block;
  }

  template <bool ACROSS>
  __device__ void store(u16* row, int k, int index) const {
    for_each_part<ACROSS>(reinterpret_cast<uint4*>(row), k, index,
                          [&](int part, uint4& bits) { bits = parts[part]; });
  }

  template <bool ACROSS, class Part, class Visit>
  __device__ static void for_each_part(Part* row, u32 k, u32 index, Visit visit) {
    const u32 block = ACROSS ? index & ~3 : index;
    Part* first = row + (block * 4 + (index - block));
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      if (block + ACROSS * part < k / BLOCK) visit(part, first[ACROSS ? 4 * part : part]);
    }
  }

  // Needs Hopper.
  __device__ float largest() const {
    const auto larger = larger_magnitudes<INPUT_TYPE>;
    const auto of = [&](uint4 part) {
      return larger(larger(part.x, part.y), larger(part.z, part.w));
    };
    const u32 tops = larger(larger(of(parts[0]), of(parts[1])), larger(of(parts[2]), of(parts[3])));
    return max_or_nan(fabsf(widen<INPUT_TYPE>(tops)), fabsf(widen<INPUT_TYPE>(tops >> 16)));
  }

  __device__ void add(const PackedBlock& other) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const auto sum = [&](int word) {
        return add_pair<INPUT_TYPE>(word_of(parts[part], word), word_of(other.parts[part], word));
      };
      parts[part] = {sum(0), sum(1), sum(2), sum(3)};
    }
  }
};

struct ActivationBlock {
  float values[BLOCK];

  ActivationBlock() = default;

  __device__ ActivationBlock(const PackedBlock& packed) {
#pragma unroll
    for (int pair = 0; pair < BLOCK / 2; ++pair) {
      set_pair(2 * pair, word_of(packed.parts[pair / 4], pair % 4));
    }
  }

  template <Type TYPE = INPUT_TYPE>
  __device__ PackedBlock packed() const {
    PackedBlock result;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const auto pair = [&](int first) {
        return round_pair<TYPE>(values[part * 8 + first], values[part * 8 + first + 1]);
      };
      result.parts[part] = {pair(0), pair(2), pair(4), pair(6)};
    }
    return result;
  }

  // Elements `index` and `index + 4` of a part, as `decode_strided_pair` pairs the weights.
  template <Type TYPE>
  __device__ u32 strided_pair(int part, int index) const {
    return round_pair<TYPE>(values[part * 8 + index], values[part * 8 + index + 4]);
  }

  __device__ void multiply(float factor) {
#pragma unroll
    for (int index = 0; index < BLOCK; ++index) values[index] = __fmul_rn(values[index], factor);
  }

  __device__ void multiply(const ActivationBlock& other) {
#pragma unroll
    for (int index = 0; index < BLOCK; ++index) values[index] *= other.values[index];
  }

  // These two take four chains, since a thread's latency is the whole call's at a few tokens.
  __device__ float sum_of_squares() const {
    float sums[4] = {};
#pragma unroll
    for (int index = 0; index < BLOCK; ++index) sums[index % 4] += values[index] * values[index];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  __device__ float largest() const {
    float tops[4] = {};
#pragma unroll
    for (int index = 0; index < BLOCK; ++index) {
      tops[index % 4] = max_or_nan(tops[index % 4], fabsf(values[index]));
    }
    return max_or_nan(max_or_nan(tops[0], tops[1]), max_or_nan(tops[2], tops[3]));
  }

  __device__ void round_to_e4m3() {
#pragma unroll
    for (int index = 0; index < BLOCK; index += 2) {
      u32 pair;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
          : "=r"(pair)
          : "h"(round_pair_to_e4m3(values[index], values[index + 1])));
      set_pair<Type::float16>(index, pair);
    }
  }

  // Does what needs no other block of the token, but for w4a16's rounding to INPUT_TYPE.
  // Returns w4a4's scale byte, or -1 for a block of zeros.
  __device__ int apply_scheme() {
    if (ROTATE) rotate();
    return ROUNDING == Rounding::mxfp4 ? round_to_mxfp4() : 0;
  }

 private:
  template <Type TYPE = INPUT_TYPE>
  __device__ void set_pair(int index, u32 pair) {
    values[index] = widen<TYPE>(pair);
    values[index + 1] = widen<TYPE>(pair >> 16);
  }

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
    multiply(0.17677669529663687f);  // 32^-0.5
  }

  __device__ int round_to_mxfp4() {
    const u32 bits = __float_as_uint(largest());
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
