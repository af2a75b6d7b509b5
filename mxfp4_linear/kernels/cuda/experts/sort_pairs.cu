// Experts with many tokens: gives each pair a row, so that an expert's pairs are consecutive and in
// their own order, and cuts each expert's rows into tiles of at most TOKENS.
//
// Every block counts all pairs for itself, which is quicker than a second launch, and then places
// its own few. An expert's rows start at a multiple of eight, as the swizzle needs.
#include "routing.cuh"

// A block has a thread for each expert, and for each of its own pairs.
constexpr int MAX_THREADS = 1024;
constexpr int OWN_PAIRS = 256;

// Returns the sum over all earlier threads.
__device__ inline u64 exclusive_scan(u64 value) {
  __shared__ u64 warp_totals[MAX_THREADS / 32];
  const auto scan_warp = [](u64 sum) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u64 lower = __shfl_up_sync(ALL_LANES, sum, distance);
      if (lane_id() >= distance) sum += lower;
    }
    return sum;
  };
  const u64 in_warp = scan_warp(value);
  if (lane_id() == 31) warp_totals[threadIdx.x / 32] = in_warp;
  __syncthreads();
  const u64 total = lane_id() < blockDim.x / 32 ? warp_totals[lane_id()] : 0;
  return __shfl_sync(ALL_LANES, scan_warp(total) - total, threadIdx.x / 32) + in_warp - value;
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    mxfp4_sort_pairs(const __grid_constant__ Call call) {
  __shared__ int earlier[MAX_THREADS], later[MAX_THREADS], next_row[MAX_THREADS];  // by expert
  const int first_pair = blockIdx.x * OWN_PAIRS, pair = first_pair + threadIdx.x;
  earlier[threadIdx.x] = later[threadIdx.x] = 0;
  touch_arguments(call);
  __syncthreads();
  await_previous_kernel();
  let_next_kernel_start();

  const bool is_own = threadIdx.x < OWN_PAIRS && pair < call.tokens;
  const int own_expert = expert_or_none(call, is_own ? pair : call.tokens);
  constexpr int BATCH = 4;  // loads in flight
  if (gridDim.x == 1 && own_expert >= 0) atomicAdd(later + own_expert, 1);
  for (int first = threadIdx.x; gridDim.x > 1 && first < call.tokens; first += BATCH * blockDim.x) {
    int experts[BATCH];
#pragma unroll
    for (int turn = 0; turn < BATCH; ++turn) {
      experts[turn] = expert_or_none(call, first + turn * blockDim.x);
    }
#pragma unroll
    for (int turn = 0; turn < BATCH; ++turn) {
      int* counts = first + turn * blockDim.x < first_pair ? earlier : later;
      if (experts[turn] >= 0) atomicAdd(counts + experts[turn], 1);
    }
  }
  __syncthreads();

  const int count = earlier[threadIdx.x] + later[threadIdx.x], tiles = ceil_div(count, TOKENS);
  const u64 starts = exclusive_scan(u64(tiles) << 32 | ceil_div(count, 8) * 8);
  const int first_row = u32(starts), first_tile = starts >> 32;
  next_row[threadIdx.x] = first_row + earlier[threadIdx.x];
  if (blockIdx.x == 0) {
    const int height = ceil_div(count, 8 * max(tiles, 1)) * 8;
    for (int tile = 0; tile < tiles; ++tile) {
      call.token_tiles[1 + first_tile + tile] = {int(threadIdx.x), first_row + tile * height,
                                                 min(height, count - tile * height)};
    }
    if (threadIdx.x == blockDim.x - 1) call.token_tiles[0].count = first_tile + tiles;
  }

  // The warps take turns, so that the order is the same on every call.
  const u32 same = __match_any_sync(ALL_LANES, own_expert);
  const int rank = __popc(same & (1u << lane_id()) - 1);
  int row = 0;
  for (int turn = 0; turn * 32 < min(call.tokens - first_pair, OWN_PAIRS); ++turn) {
    __syncthreads();
    if (threadIdx.x / 32 == turn && own_expert >= 0 && rank == 0) {
      row = next_row[own_expert];
      next_row[own_expert] = row + __popc(same);
    }
  }
  row = __shfl_sync(ALL_LANES, row, __ffs(same) - 1) + rank;
  if (own_expert >= 0) call.pair_of_row[row] = pair;
  if (is_own) call.row_of_pair[pair] = own_expert >= 0 ? row : -1;
}
