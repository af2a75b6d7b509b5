// How the matrix kernels divide their work. A plan chooses the settings:
//
//   TOKENS     in a block's tile             TILES    of 16 weight rows, for each warp
//   ROW_WARPS  that take different rows      K_WARPS  that take the same rows and divide K
//   SPLITS     blocks that divide K further: a cluster, unless split_k_reduce.cu adds their sums
//   DEPTH      steps of weights that a warp has in flight
#pragma once
#include "call.cuh"

constexpr int WARPS = ROW_WARPS * K_WARPS;
constexpr bool DIVIDES_K = K_WARPS * SPLITS > 1;
constexpr int THREADS = 32 * WARPS;
constexpr int QUAD_ROWS = 2 * TILES;
constexpr int WARP_ROWS = 16 * TILES;
constexpr int ROWS = ROW_WARPS * WARP_ROWS;
constexpr int OUTPUT_ROWS = GATED ? ROWS / 2 : ROWS;  // a gate takes half of a tile's rows
constexpr int OCTETS = (TOKENS + 7) / 8;              // tensor cores take tokens in eights

// Four of a thread's accumulators, on their way through memory to be added to others.
__device__ inline float4 four_from(const float* first) {
  return {first[0], first[1], first[2], first[3]};
}

__device__ inline void add_four(float* first, float4 others) {
  first[0] += others.x, first[1] += others.y, first[2] += others.z, first[3] += others.w;
}
