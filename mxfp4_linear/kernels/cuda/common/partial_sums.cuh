// The split-K reduction: how the sums of K's parts meet, in shared or in scratch memory.
#pragma once
#include "output.cuh"

__device__ inline float4 add(float4 first, float4 second) {
  return {first.x + second.x, first.y + second.y, first.z + second.z, first.w + second.w};
}

// Four rows of one token, whose splits of K have been added up.
struct FourSums {
  float4 sum;
  const RowTerms* terms;

  __device__ float finish(int row, float scale) const {
    return terms[row].finish(row == 0 ? sum.x : row == 1 ? sum.y : row == 2 ? sum.z : sum.w, scale);
  }
};

// Without a gate, `gate` is not used.
__device__ inline void finish_and_store(const Call& call, bool is_live, int token, int row,
                                        FourSums up, FourSums gate, float scale) {
  float values[4];
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    values[index] = activate(call, up.finish(index, scale), gate.finish(index, scale));
  }
  store_outputs(call, is_live, row, call.y + u64(token) * call.n + row, values);
}

// Where a split that is in no cluster leaves four rows of one token, for split_k_reduce.cu.
__device__ inline float4* scattered_sums(const Call& call, int split, int token, int row) {
  const u32 index = (split * call.tokens + token) * call.padded_n() + row;
  return reinterpret_cast<float4*>(call.scratch) + index / 4;
}

// Adds the partial sums of K_WARPS warps in each of a cluster's SPLITS blocks, always in one order.
// Every block keeps its own in shared memory as [part][token][row], and finishes a share of y.
class PartialSums {
 public:
  __device__ PartialSums(u32 address, int live_tokens) : address(address), tokens(live_tokens) {}

  // Every thread of the block calls this. The tokens' scales go into the padding of the first part.
  template <class Tokens>
  __device__ void write(const Call& call, const Tokens& members, const Accumulators& sums, int part,
                        int warp_first_row) const {
    float scales[ceil_div(TOKENS, THREADS)];
#pragma unroll
    for (int first = 0; first < TOKENS; first += THREADS) {
      scales[first / THREADS] = members.scale(call, min(int(first + threadIdx.x), tokens - 1));
    }
    struct alignas(4 * QUAD_ROWS) Values {
      float of_row[QUAD_ROWS];
    };
#pragma unroll
    for (int column = 0; column < 2 * OCTETS; ++column) {
      const int token = column / 2 * 8 + lane_in_quad() * 2 + column % 2;
      Values values;
#pragma unroll
      for (int index = 0; index < QUAD_ROWS; ++index) {
        values.of_row[index] = sum_at(sums, index, column / 2, column % 2);
      }
      if (token < tokens)
        shared_at<Values>(at(part, token, warp_first_row + quad_id() * QUAD_ROWS)) = values;
    }
#pragma unroll
    for (int first = 0; first < TOKENS * SCALES_TOKENS; first += THREADS) {
      const int token = first + threadIdx.x;
      if (token < tokens) shared_at<float>(at(0, token, ROWS)) = scales[first / THREADS];
    }
  }

  // Every thread of the cluster calls this. A gate's rows are the second half of the block's.
  template <class Tokens>
  __device__ void reduce_and_store(const Call& call, const Tokens& members, int first_row,
                                   const RowTerms* block_terms) const {
    share_with_cluster<SPLITS>();
    const int row = threadIdx.x % ROW_THREADS * 4, gate_row = row + GATED * OUTPUT_ROWS;
    RowTerms terms[4], gate_terms[4];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      terms[index] = block_terms[row + index], gate_terms[index] = block_terms[gate_row + index];
    }
    constexpr int PASSES = (TOKENS + SPLITS * BLOCK_TOKENS - 1) / (SPLITS * BLOCK_TOKENS);
    constexpr int MAX_BATCH = GATED ? 1 : 4,
                  BATCH = PASSES < MAX_BATCH ? PASSES : MAX_BATCH;  // in flight
    const int own_token = threadIdx.x / ROW_THREADS * SPLITS + blockIdx.x % SPLITS;
    for (int first = own_token; first < tokens; first += BATCH * SPLITS * BLOCK_TOKENS) {
      float4 totals[BATCH], gate_totals[BATCH] = {};
      float scales[BATCH];
#pragma unroll
      for (int pass = 0; pass < BATCH; ++pass) {
        const int token = min(first + pass * SPLITS * BLOCK_TOKENS, tokens - 1);
        scales[pass] = SCALES_TOKENS ? shared_at<float>(at(0, token, ROWS)) : 1;
        totals[pass] = total<SPLITS>(token, row);
        if (GATED) gate_totals[pass] = total<SPLITS>(token, gate_row);
      }
#pragma unroll
      for (int pass = 0; pass < BATCH; ++pass) {
        const int token = first + pass * SPLITS * BLOCK_TOKENS;
        finish_and_store(call, token < tokens, members.at(token).index, first_row + row,
                         {totals[pass], terms}, {gate_totals[pass], gate_terms}, scales[pass]);
      }
    }
  }

  // Without a cluster, every thread of the block calls this instead, and split_k_reduce.cu
  // finishes.
  __device__ void scatter(const Call& call, int first_token, int first_row) const {
    __syncthreads();
    const int row = threadIdx.x % ROW_THREADS * 4;
    if (first_row + row >= call.padded_n()) return;
#pragma unroll 4
    for (int token = threadIdx.x / ROW_THREADS; token < tokens; token += BLOCK_TOKENS) {
      *scattered_sums(call, blockIdx.x % SPLITS, first_token + token, first_row + row) =
          total<1>(token, row);
    }
  }

 private:
  // Each thread keeps the same four rows, and each pass takes some more tokens.
  static constexpr int ROW_THREADS = OUTPUT_ROWS / 4, BLOCK_TOKENS = THREADS / ROW_THREADS;

  // Four floats of padding keep a quarter warp's writes in different banks.
  __device__ u32 at(int part, int token, int row) const {
    return address + ((part * TOKENS + token) * (ROWS + 4) + row) * 4;
  }

  template <int BLOCKS>
  __device__ float4 total(int token, int row) const {
    float4 sum = {};
#pragma unroll
    for (int source = 0; source < BLOCKS * K_WARPS; ++source) {
      sum = add(sum, load_from_block<BLOCKS>(at(source % K_WARPS, token, row), source / K_WARPS));
    }
    return sum;
  }

  const u32 address;
  const int tokens;
};

// The end of a kernel that used PartialSums. No block may leave while another reads its shared
// memory, and a repair must follow every block's stores. All blocks of a cluster share their rows
// and tokens, so they agree on `repairing`.
__device__ inline void finish_cluster(bool repairing) {
  if (repairing) {
    sync_cluster<SPLITS>();
  } else if constexpr (SPLITS > 1) {
    meet_cluster();
  }
}
