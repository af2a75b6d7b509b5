// How the matrix kernels divide their work. plans.py chooses the settings:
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

// Four of a thread's sums, on their way to the thread that adds them to its own. Neighbours trade
// places, which makes the compiler keep each sum in the other register bank than the `wgmma` result
// that is added to it.
struct alignas(16) SentSums {
  float4 values;

  __device__ static SentSums of(const float* four) {
    return {{four[1], four[0], four[3], four[2]}};
  }
  __device__ void add_to(float* four) const {
    four[0] += values.y, four[1] += values.x, four[2] += values.w, four[3] += values.z;
  }
};
