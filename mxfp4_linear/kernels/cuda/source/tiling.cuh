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
