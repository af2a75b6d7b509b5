// What every kernel is told: the settings it is compiled with, and the arguments of one call.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

enum class Type { none, bfloat16, float16, float32, float8 };
enum class Rounding { none, mxfp4, float8 };
enum class Function { none, silu, gelu, gelu_tanh, relu2, silu_step, situ };

// INPUT_TYPE: the Type of x and y.         OPERAND_TYPE: what the tensor cores get.
// ROUNDING: the scheme's, of x.            ROTATE, NORM, RESIDUAL, WEIGHS_INPUT: see operation.py.
// ACTIVATION: the Function of the sums.    GATED: it takes those of a gate too.
// CLAMPS: and has a limit or an offset.
// GROUPED: the weights are stacks of experts, and a "token" is a pair of a token and an expert.
// FOLLOWS_GATE_UP: this is their down projection, so the previous kernel is ours, and has waited
// for all before it.
// SORTED: and x, once prepared, and y have the pairs in the order that sort_pairs.cu gave them.
// ALIGNED_N: N is a multiple of 4 (8 in stream.cu), so outputs can be stored several at a time.
#include "settings.h"

constexpr int BLOCK = 32;  // elements that share a scale
// The elements of K that a warp takes at once: a block for each lane of a quad.
constexpr int STEP = 4 * BLOCK;
constexpr u32 ALL_LANES = 0xFFFFFFFF;

// A weight or a stack of them, as weights/packed.py holds it.
struct Matrix {
  const u8* codes;
  const u8* scales;
  const u16* row_ranges;  // low byte: the row's top scale; high byte: its ScaleSpread
  const void* bias;
};

// Some consecutive rows of the prepared input, which one expert multiplies.
struct alignas(16) TokenTile {
  int expert, first, count;
};

// call.py packs this, field for field.
struct Call {
  const u16* x;
  u16* y;
  Matrix weight, gate;
  const float* input_scale;  // static, or null
  const u16 *norm_weight, *residual;
  u16* new_residual;

  u8* scratch;           // x as prepare_input.cu leaves it, or the sums for split_k_reduce.cu
  float* token_scales;   // what prepare_input.cu divided each token by
  u32* has_wide_tokens;  // under w4a4: whether E5M2 could not hold some token. May be null
  u32* flags;            // stream_k.cuh: which warps have left their partial sums
  float4* partials;

  const void *top_k_index, *top_k_weights;
  int* row_of_pair;        // in the prepared input, as sort_pairs.cu orders it, or -1
  int* pair_of_row;        // the inverse
  TokenTile* token_tiles;  // after one entry whose `count` is their number

  int tokens;
  int tile_tokens;    // that a tile really takes: TOKENS or fewer
  int prepared_rows;  // that `scratch` has room for
  int n, k;
  Type bias_type;
  int split_steps;  // steps in each of the ranges that K is cut into
  int input_steps;  // steps of x that are held at once: in decode.cu's shared memory, or `scratch`
  int prefetch_steps;  // steps of weights that a warp pulls into L2 while the previous kernel ends
  int prefetch_distance;  // in tokens, for prepare_input.cu; or all of them, for none
  int reads_weights_once;
  int follows_our_call;  // directly, so that nothing that still runs can be writing the weights
  int flag_count;
  int experts, top_k;
  int pairs_per_input;  // that read one row of x: top_k, or 1 in the down projection
  int pairs_per_token;  // that prepare_input.cu rounds as one: 1 if each has a factor of its own
  int index_bytes;
  Type router_weight_type;
  float epsilon, limit, alpha, offset;

  __device__ int steps() const { return u32(k + STEP - 1) / STEP; }
  __device__ u64 padded_k() const { return u32(k + 255) & ~255; }
  __device__ int padded_n() const { return (n + 31) & ~31; }

  __device__ bool is_stream_k() const { return flag_count; }
  // Whether stream.cu may start beside the kernel before prepare_input.cu.
  __device__ bool starts_early() const { return !GROUPED && prefetch_steps; }

  __device__ Matrix matrix(bool is_gate) const { return GATED && is_gate ? gate : weight; }
  // Where an expert's row lies in a stack. The scales alone pad each expert.
  __device__ u32 stacked(int expert, int row) const { return GROUPED ? expert * n + row : row; }
  __device__ u32 stacked_scales(int expert, int row) const {
    return GROUPED ? expert * ((n + 255) & ~255) + row : row;
  }
};

// A tensor-core fragment gives each quad of four lanes its own rows.
__device__ inline int lane_id() { return threadIdx.x % 32; }
__device__ inline int quad_id() { return lane_id() / 4; }
__device__ inline int lane_in_quad() { return threadIdx.x % 4; }
// The shuffle tells the compiler that the value is the same across the warp.
__device__ inline int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
__device__ inline int warp_id() { return uniform(threadIdx.x / 32); }
// The compiler would work an address out again on every trip of a loop, to save a register. It
// cannot do that to the result of a shuffle.
__device__ inline u32 kept_in_register(u32 value) {
  return __shfl_sync(ALL_LANES, value, lane_id());
}

__device__ constexpr u32 ceil_div(u32 value, u32 divisor) {
  return (value + divisor - 1) / divisor;
}
