// Up to 32 tokens, on Ampere and later: one launch, bound by reading the weights.
//
// The weights are the left operand of `mma`, so that the narrow side of the instruction takes the
// tokens. A block is ROW_WARPS x K_WARPS warps, which share one copy of x in shared memory. On
// Hopper a cluster of SPLITS blocks divides K further, which also divides the traffic for x.
#include "partial_sums.cuh"
#include "repair.cuh"

// A single token is worth a pass too, which saves pairing its elements again in every step.
constexpr bool TRANSFORMS_INPUT = QUANTIZE || ROTATE || TOKENS == 1;

// Some steps of x, as [step][token][block][part of 16 bytes].
class SharedInput {
 public:
  __device__ SharedInput(const Call& call, u32 address) : address(address) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      // Columns past the last token read it again, and their sums are dropped.
      const int token = min(octet * 8 + quad_id(), call.tokens - 1);
      own_blocks[octet] = kept_in_register(at(0, token, lane_in_quad(), 0));
    }
  }

  __device__ void request(const Call& call, int first_step, int steps) const {
    const int piece = threadIdx.x % 16;
    for (u32 line = threadIdx.x / 16; line < steps * TOKENS; line += THREADS / 16) {
      const int step = line / TOKENS, token = line % TOKENS;
      const int column = (first_step + step) * STEP + piece * 8;
      if (token < call.tokens) {
        const u16* source = call.x + u64(token) * call.k + min(column, call.k - 8);
        copy_16_bytes_or_zeros_async(at(step, token, piece / 4, piece % 4), source,
                                     column < call.k);
      }
    }
    commit_copies();
  }

  // Rotates and rounds in place, and leaves the pairs in the order that `operands` returns.
  __device__ void transform(const Call& call, int steps) const {
    for (u32 line = threadIdx.x / 4; line < steps * TOKENS; line += THREADS / 4) {
      const int step = line / TOKENS, token = line % TOKENS;
      if (token >= call.tokens) continue;
      ActivationBlock block;
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        block.set_part(part, shared_at<uint4>(at(step, token, lane_in_quad(), part)));
      }
      block.apply_scheme();
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const auto pair = [&](int index) {
          return round_pair<OPERAND_TYPE>(block.values[part * 8 + index],
                                          block.values[part * 8 + index + 4]);
        };
        shared_at<uint4>(at(step, token, lane_in_quad(), part)) = {pair(0), pair(1), pair(2),
                                                                   pair(3)};
      }
    }
  }

  // Eight elements of the lane's own block, paired as `decode_strided_pair` pairs the weights.
  __device__ uint4 operands(int step, int octet, int part) const {
    const uint4 bits = shared_at<uint4>((own_blocks[octet] ^ part * 16) + step * TOKENS * STEP * 2);
    if (TRANSFORMS_INPUT) return bits;
    return {pick_bytes(bits.x, bits.z, 0x5410), pick_bytes(bits.x, bits.z, 0x7632),
            pick_bytes(bits.y, bits.w, 0x5410), pick_bytes(bits.y, bits.w, 0x7632)};
  }

 private:
  // The XOR spreads two tokens' four blocks over all banks.
  __device__ u32 at(int step, int token, int block, int part) const {
    return address + (step * TOKENS + token) * STEP * 2 + block * 64 +
           (part ^ block >> 1 ^ (token & 1) * 2) * 16;
  }

  const u32 address;  // a multiple of 64
  u32 own_blocks[OCTETS];
};

__device__ inline void mma(float* sums, const u32 (&weights)[4], u32 inputs_low, u32 inputs_high) {
#define MMA(type)                                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                 \
      ".f32 "                                                                                \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                           \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(inputs_low), \
        "r"(inputs_high))
  if (IS_FLOAT16) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
#undef MMA
}

// The order of K within a step is free as long as both operands agree, so each lane of a quad
// simply takes a whole block, with one scale.
__device__ inline void multiply_step(Sums& sums, const uint4 (&codes)[QUAD_ROWS],
                                     const u32 (&levels)[QUAD_ROWS], const SharedInput& input,
                                     int step) {
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    uint4 inputs[OCTETS];
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      inputs[octet] = input.operands(step, octet, part);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        u32 weights[4];
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          const int row = tile * 2 + index % 2;
          weights[index] = decode_strided_pair(word_of(codes[row], part), half * 2 + index / 2,
                                               pair_multiplier(levels[row]));
        }
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) {
          mma(&sums[tile][octet * 4], weights, word_of(inputs[octet], half * 2),
              word_of(inputs[octet], half * 2 + 1));
        }
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) CLUSTER_SHAPE
    mxfp4_decode(const __grid_constant__ Call call) {
  // Row terms, then the warps' rings, then x. The partial sums reuse the last two.
  extern __shared__ __align__(128) u8 shared[];
  RowTerms* terms = reinterpret_cast<RowTerms*>(shared);
  const u32 rings = shared_address(terms + ROWS);

  const int warp = warp_id(), row_warp = warp % ROW_WARPS, k_warp = warp / ROW_WARPS;
  const int block_first_row = blockIdx.x / SPLITS * ROWS;
  const int first_row = block_first_row + row_warp * WARP_ROWS;
  const int first_step = blockIdx.x % SPLITS * call.split_steps;
  const int end_step = min(first_step + call.split_steps, call.steps());
  const WeightSource source(call, first_row);
  WeightRing ring(rings + warp * RING_BYTES, true);
  const SharedInput input(call, rings + WARPS * RING_BYTES);

  const int prefetch_start = first_step + k_warp * call.prefetch_steps;
  source.prefetch(prefetch_start, min(call.prefetch_steps, end_step - prefetch_start));
  await_previous_kernel();
  let_next_kernel_start();

  // The small loads go first, or they would queue behind megabytes of weights.
  const RowSetup setup(call, first_row);
  input.request(call, first_step, min(call.chunk_steps, end_step - first_step));
  int step = first_step + k_warp;
#pragma unroll
  for (int ahead = 0; ahead < DEPTH; ++ahead) {
    ring.request(source, step + ahead * K_WARPS, step + ahead * K_WARPS < end_step);
  }
  await_copies<DEPTH>();

  Sums sums = {};
  for (int chunk = first_step;;) {
    const int chunk_end = min(chunk + call.chunk_steps, end_step);
    __syncthreads();
    if (TRANSFORMS_INPUT) {
      input.transform(call, chunk_end - chunk);
      __syncthreads();
    }
    int offsets[QUAD_ROWS];
    setup.level_offsets(offsets);
#pragma unroll 1
    for (; step < chunk_end; step += K_WARPS) {
      uint4 codes[QUAD_ROWS];
      u32 levels[QUAD_ROWS];
      ring.await_slot();
#pragma unroll
      for (int row = 0; row < QUAD_ROWS; ++row) codes[row] = ring.codes(row);
      ring.levels(first_row, step, offsets, levels);
      ring.request(source, step + DEPTH * K_WARPS, step + DEPTH * K_WARPS < end_step);
      multiply_step(sums, codes, levels, input, step - chunk);
    }
    if (chunk_end == end_step) break;
    chunk = chunk_end;
    __syncthreads();
    input.request(call, chunk, min(call.chunk_steps, end_step - chunk));
    await_copies<0>();
  }

  if (k_warp == 0) setup.publish(terms + row_warp * WARP_ROWS);
  const u32 unfit_rows = setup.unfit_rows();
  const bool repairing = __syncthreads_or(unfit_rows);
  const PartialSums partials(rings, call.tokens);
  partials.write(sums, k_warp, row_warp * WARP_ROWS);
  partials.reduce_and_store(call, 0, block_first_row, terms);
  finish_cluster(repairing);
  if (repairing && k_warp == 0 && first_step == 0)
    repair(call, unfit_rows, 0, call.tokens, first_row);
}
