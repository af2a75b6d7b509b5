// Up to 32 tokens, on Ampere and later: one launch, bound by reading the weights.
//
// The weights are the left operand of `mma`, so that the narrow side of the instruction takes the
// tokens. A block is ROW_WARPS x K_WARPS warps, which share one copy of x in shared memory. On
// Hopper a cluster of SPLITS blocks divides K further, which also divides the traffic for x. With a
// gate, the second half of the row warps take it.
//
// Setting: STREAMS_INPUT (x needs no pass and fits whole, so its first steps can arrive with their
// weights).
#include "decode_input.cuh"
#include "partial_sums.cuh"
#include "repair.cuh"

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
__device__ inline void multiply_step(Accumulators& sums, const uint4 (&codes)[QUAD_ROWS],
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
  // The table if it is needed, row terms, the warps' rings, and x. Partial sums reuse the last two.
  extern __shared__ __align__(128) u8 shared[];
  RowTerms* terms = reinterpret_cast<RowTerms*>(shared + WHOLE_TOKENS * sizeof(TokenTable));
  const u32 rings = shared_address(terms + ROWS);

  touch_arguments(call);
  BlockTokens tokens = {*reinterpret_cast<TokenTable*>(shared), call.tokens, 0};
  u32 row_tile = blockIdx.x / SPLITS;
  if constexpr (GROUPED) {
    static_assert(!GROUPED || SPLITS == 1 && WHOLE_TOKENS);
    // Some block must wait even if none has work, for the next kernel's wait to cover all before.
    if (!FOLLOWS_GATE_UP || blockIdx.x == 0) await_previous_kernel();
    let_next_kernel_start();
    const u32 row_tiles = ceil_div(call.n, OUTPUT_ROWS);
    tokens.first_pair = row_tile / row_tiles;
    tokens.expert = expert_of(call, tokens.first_pair);
    tokens.count = TOKENS == 1 ? tokens.expert >= 0
                               : find_group<TOKENS>(call, tokens.first_pair, tokens.expert,
                                                    tokens.table.pairs);
    if (tokens.count == 0) return;
    row_tile %= row_tiles;
    if (TOKENS > 1) __syncthreads();
  }

  const int warp = warp_id(), row_warp = warp % ROW_WARPS, k_warp = warp / ROW_WARPS;
  const bool is_gate = GATED && row_warp >= ROW_WARPS / 2;
  const int block_first_row = row_tile * OUTPUT_ROWS;
  const int first_row = block_first_row + row_warp * WARP_ROWS - is_gate * OUTPUT_ROWS;
  const int first_step = blockIdx.x % SPLITS * call.split_steps;
  const int end_step = min(first_step + call.split_steps, call.steps());
  // The steps of x that the block holds.
  const int first_held = WHOLE_TOKENS ? 0 : first_step;
  const int end_held = WHOLE_TOKENS ? call.steps() : end_step;
  const WeightSource source(call, first_row, is_gate, tokens.expert);
  WeightRing ring(rings + warp * RING_BYTES, true);
  const SharedInput input(tokens, rings + WARPS * RING_BYTES);
  int step = first_step + k_warp;
  const auto fill_ring = [&] {
#pragma unroll
    for (int ahead = 0; ahead < DEPTH; ++ahead) {
      const int later = step + ahead * K_WARPS;
      if (STREAMS_INPUT) {  // the last slot brings all the rest, which spares the main loop
        const int end = ahead + 1 < DEPTH ? min(later + 1, end_step) : end_step;
#pragma unroll 1
        for (int each = later; each < end; each += K_WARPS) {
          input.request_step(call, each, each - first_step);
        }
      }
      ring.request(source, later, later < end_step);
    }
  };

  if (FOLLOWS_GATE_UP) fill_ring();
  const int prefetch_start = first_step + k_warp * call.prefetch_steps;
  if (!GROUPED)
    source.prefetch(prefetch_start, min(call.prefetch_steps, end_step - prefetch_start));
  prefetch_norm_weight(call);
  await_previous_kernel();
  let_next_kernel_start();

  // The small loads go first, or they would queue behind megabytes of weights.
  const RowSetup setup(call, first_row, is_gate, tokens.expert);
  if (!STREAMS_INPUT) input.request(call, first_held, min(call.input_steps, end_held - first_held));
  if (!FOLLOWS_GATE_UP) fill_ring();
  await_copies<FOLLOWS_GATE_UP ? 0 : DEPTH>();

  Accumulators sums = {};
  for (int chunk = first_held;;) {
    const int chunk_end = WHOLE_TOKENS ? end_step : min(chunk + call.input_steps, end_step);
    if (!STREAMS_INPUT) __syncthreads();
    if (TRANSFORMS_INPUT) {
      input.transform(call, WHOLE_TOKENS ? end_held : chunk_end - chunk);
      __syncthreads();
    }
    int offsets[QUAD_ROWS];
    setup.level_offsets(offsets);
#pragma unroll 1
    for (; step < chunk_end; step += K_WARPS) {
      uint4 codes[QUAD_ROWS];
      u32 levels[QUAD_ROWS];
      ring.await_slot();
      if (STREAMS_INPUT && ROW_WARPS > 1) sync_threads(1 + k_warp, 32 * ROW_WARPS);
#pragma unroll
      for (int row = 0; row < QUAD_ROWS; ++row) codes[row] = ring.codes(row);
      ring.levels(first_row, step, offsets, levels);
      ring.request(source, step + DEPTH * K_WARPS, step + DEPTH * K_WARPS < end_step);
      multiply_step(sums, codes, levels, input, step - chunk);
    }
    if (STREAMS_INPUT || chunk_end == end_step) break;
    chunk = chunk_end;
    __syncthreads();
    input.request(call, chunk, min(call.input_steps, end_step - chunk));
    await_copies<0>();
  }

  if (k_warp == 0) setup.publish(terms + row_warp * WARP_ROWS);
  const u32 unfit_rows = setup.unfit_rows();
  // After named barriers, racecheck does not count one that also reduces.
  if (STREAMS_INPUT && ROW_WARPS > 1) __syncthreads();
  const bool repairing = __syncthreads_or(unfit_rows);
  const PartialSums partials(rings, tokens.count);
  partials.write(call, tokens, sums, k_warp, row_warp * WARP_ROWS);
  partials.reduce_and_store(call, tokens, block_first_row, terms);
  finish_cluster(repairing);
  if (repairing && k_warp == 0 && first_step == 0) repair_rows(call, unfit_rows, first_row, tokens);
}
