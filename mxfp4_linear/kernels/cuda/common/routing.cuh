// Which row of x a kernel's token is, and for experts, what the router chose.
//
// Pair `t * top_k + j` is token t with its j-th expert.
#pragma once
#include "ptx.cuh"

// Returns -1 for an index that names no expert.
__device__ inline int expert_of(const Call& call, int pair) {
  // No branch on the type, so that a loop's loads can be in flight together.
  const u32 words = u32(call.index_bytes) / 4;
  const u32* index = static_cast<const u32*>(call.top_k_index) + pair * words;
  const u32 low = index[0], high = index[words - 1] * (words - 1);
  return (low < call.experts) & (high == 0) ? int(low) : -1;
}

// Also for a pair past the last.
__device__ inline int expert_or_none(const Call& call, int pair) {
  return expert_of(call, min(pair, call.tokens - 1)) | -(pair >= call.tokens);
}

__device__ inline float router_weight(const Call& call, int pair) {
  return load_float(call.top_k_weights, call.router_weight_type, pair);
}

// Where both projections leave a pair's outputs. A pair with no expert has none, and gets any row.
__device__ inline int output_row_of(const Call& call, int pair) {
  return SORTED ? max(call.row_of_pair[pair], 0) : pair;
}

struct Token {
  int index;  // for experts, the pair
  int expert = 0;

  __device__ int output_row(const Call& call) const { return output_row_of(call, index); }
  __device__ int input_row(const Call& call) const {
    return FOLLOWS_GATE_UP ? output_row(call) : GROUPED ? u32(index) / call.pairs_per_input : index;
  }
};

// With a few tokens there is no sort. Each pair has its blocks, and those of an expert's first pair
// take its next CAPACITY - 1 too, so that the weights are read once. Every warp calls this.
// Returns the number of pairs to take, perhaps none, and leaves them in `members`.
template <int CAPACITY>
__device__ inline int find_group(const Call& call, int pair, int expert, int* members) {
  constexpr int MAX_PAIRS = 256;
  int experts[MAX_PAIRS / 32];
#pragma unroll
  for (int turn = 0; turn < MAX_PAIRS / 32; ++turn) {
    const int other = turn * 32 + lane_id();
    experts[turn] = expert_or_none(call, other);
  }
  int earlier = 0, count = 0;
#pragma unroll
  for (int turn = 0; turn < MAX_PAIRS / 32; ++turn) {
    if (turn * 32 >= call.tokens) break;
    const bool is_same = experts[turn] == expert, is_earlier = turn * 32 + lane_id() < pair;
    const u32 later = __ballot_sync(ALL_LANES, is_same && !is_earlier);
    const int place = count + __popc(later & (1u << lane_id()) - 1);
    if (threadIdx.x < 32 && is_same && !is_earlier && place < CAPACITY) {
      members[place] = turn * 32 + lane_id();
    }
    earlier += __popc(__ballot_sync(ALL_LANES, is_same && is_earlier));
    count += __popc(later);
  }
  return expert >= 0 && earlier % CAPACITY == 0 ? min(count, CAPACITY) : 0;
}
