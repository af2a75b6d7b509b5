// Any token count, on Hopper: `wgmma` on 16-bit operands, with the weights decoded in registers.
//
// Each warp streams and decodes its own rows, and ROW_WARPS of them share a tile of TOKENS tokens.
// Blocks are persistent, and both queues run ahead across tiles. Where tiles are too few to fill
// the card, a block takes one tile and K is divided: among K_WARPS teams of warps, and among
// SPLITS blocks.
//
// Settings beyond tiling.cuh's: STAGES (steps of x in shared memory), STAGED (prepare_input.cu has
// run just before) and SCRATCH_SPLIT (split_k_reduce.cu runs next).
#include "gemm_step.cuh"
#include "partial_sums.cuh"
#include "repair.cuh"

// The dynamic shared memory. The partial sums of a cluster reuse the two rings.
struct SharedMemory {
  RowTerms terms[ROWS];
  InputRing::Barriers barriers[K_WARPS];
  alignas(1024) u8 input_stages[K_WARPS][STAGES * STAGE_BYTES];
  u8 weight_rings[WARPS][RING_BYTES];
};

__device__ inline void finish_tile(const Call& call, SharedMemory& shared, const Accumulators& sums,
                                   const TokenRange& tokens, int first_row, u32 unfit_rows,
                                   int team, int warp_row) {
  const PartialSums partials(shared_address(shared.input_stages), tokens.count);
  if constexpr (SCRATCH_SPLIT) {
    __syncthreads();
    partials.write(call, tokens, sums, team, warp_row);
    return partials.scatter(call, tokens.first, first_row - warp_row);
  }
  if constexpr (!DIVIDES_K) {
    store_sums(call, sums, tokens, first_row, shared.terms + warp_row);
    __syncwarp();
  } else {
    const bool repairing = __syncthreads_or(unfit_rows);
    partials.write(call, tokens, sums, team, warp_row);
    partials.reduce_and_store(call, tokens, first_row - warp_row, shared.terms);
    finish_cluster(repairing);
  }
}

__device__ inline void repair_tiles(const Call& call, int team) {
  // Worked out again, since what the main loop shared with this would leave the uniform registers.
  const int warp_row = warp_id() % ROW_WARPS * WARP_ROWS;
  if (team != 0 || blockIdx.x % SPLITS != 0) return;
  for (Cursor cursor(call, StepRange(call, 0)); cursor.is_live(); cursor.next_tile(call)) {
    const int first_row = cursor.first_row + warp_row;
    repair_rows(call, RowSetup(call, first_row).unfit_rows(), first_row,
                TokenRange{cursor.first_token, cursor.tokens(call)});
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) CLUSTER_SHAPE
    mxfp4_gemm(const __grid_constant__ Call call, const __grid_constant__ TensorMap map) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  SharedMemory& shared = *reinterpret_cast<SharedMemory*>(shared_bytes);
  const int warp = warp_id(), warp_row = warp % ROW_WARPS * WARP_ROWS;
  const int team = K_WARPS == 1 ? 0 : warp / ROW_WARPS;
  WeightRing weight_ring(shared_address(shared.weight_rings[warp]), false);
  InputRing input_ring(shared_address(shared.input_stages[team]), shared.barriers[team]);
  Cursor cursor(call, StepRange(call, team));
  Feeder feeder(call, map, input_ring, cursor, warp_row);

  if (warp_row == 0 && lane_id() == 0) input_ring.initialize(map, ROW_WARPS);
  touch_arguments(call);
  __syncthreads();
  const auto fill_weight_ring = [&] {
#pragma unroll 1
    for (int slot = 0; slot < DEPTH; ++slot) feeder.feed_weights(weight_ring);
  };
  // prepare_input.cu lets this kernel start only after all earlier work, and it does not write
  // weights.
  if (STAGED) fill_weight_ring();
  if (!STAGED) feeder.prefetch_weights();
  if (!STAGED) await_previous_kernel();
  RowSetup setup(call, cursor.first_row + warp_row);
  if (STAGED) await_previous_kernel();
  let_next_kernel_start();
#pragma unroll 1
  for (int round = 0; round < STAGES - 1; ++round) feeder.feed_inputs();
  if (!STAGED) fill_weight_ring();

  bool may_need_repair = false;
  while (cursor.is_live()) {
    const TokenRange tokens = {cursor.first_token, cursor.tokens(call)};
    const int first_row = cursor.first_row + warp_row;
    int offsets[QUAD_ROWS];
    setup.level_offsets(offsets);
    if (team == 0) setup.publish(shared.terms + warp_row);
    const u32 unfit_rows = setup.unfit_rows();

    Accumulators sums = {};
    int index = cursor.range.first;
#pragma unroll 1
    do {
      Step step = {weight_ring, input_ring, feeder};
      weight_ring.await_slot();
      weight_ring.levels(first_row, index, offsets, step.levels);
      multiply(sums, step);
    } while (++index < cursor.range.end);

    cursor.next_tile(call);
    if (cursor.is_live()) setup = RowSetup(call, cursor.first_row + warp_row);
    finish_tile(call, shared, sums, tokens, first_row, unfit_rows, team, warp_row);
    may_need_repair |= unfit_rows != 0;
  }
  if (!SCRATCH_SPLIT && may_need_repair) repair_tiles(call, team);
}
