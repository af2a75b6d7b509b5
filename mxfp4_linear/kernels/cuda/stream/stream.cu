// From a few tokens up, and experts, on Hopper: a persistent, warp-specialized GEMM that runs after
// prepare_input.cu. One warpgroup only fetches, by TMA. Each of the others decodes its own rows in
// registers and multiplies them by the tile's tokens. stream_k.cuh shares out the work.
//
// Settings beyond tiling.cuh's: STAGES (steps of x in shared memory), DEPTH (here in chunks, of
// which IN_FLIGHT are on their way at once), LAUNCH_REGISTERS, then REGISTERS and
// FETCHING_REGISTERS for the two roles, FEW_TOKENS (in float8, so that memory is the limit), and
// MIDDLE_TOKENS and MIN_TOKENS: the heights of the loops for an expert with fewer than TOKENS.
#include "repair.cuh"
#include "stream_step.cuh"
#include "team_sums.cuh"

struct TileTokens : TokenTile {
  const int* pair_of_row;

  __device__ Token at(int index) const {
    return {GROUPED ? pair_of_row[first + index] : first + index, expert};
  }
};

template <int HEIGHT>
__device__ inline void multiply_segment(const Call& call, const TensorMap& output_map,
                                        const SharedMemory& shared, const TileHeader& header,
                                        Multiplier& multiplier, int warp, int chunks) {
  const OutputBox box(shared, warp);
  float sums[TILES][HEIGHT / 2] = {};
  multiplier.multiply(sums, chunks);

  // The next kernel's blocks crowd onto the first SMs with room, so it should find them all idle.
  if constexpr (DIVIDES_K) {
    const TeamSums teams(shared_address(shared.inputs), shared_address(&shared.team_barrier), warp);
    teams.exchange(sums);
    let_next_kernel_start();
    if (teams.first_token() >= uniform(header.segment.tokens.count)) return;
    TeamSums::Own own = {};
    teams.add_up(own);
    box.store(call, output_map, header, own, teams.first_token());
  } else if (SplitSums<WARPS, TOKENS>::complete(call, header.segment, warp, sums)) {
    if (uniform(header.segment.ends_block)) let_next_kernel_start();
    box.store(call, output_map, header, sums);
  }
}

__device__ inline void repair_tiles(const Call& call, int warp) {
  constexpr int COLUMNS = OUTPUT_ROWS / ROW_WARPS;
  OutputBox::await_stores();
  // Any warp may have stored the outputs. All blocks of a cluster have the same rows.
  sync_threads(TeamSums::BARRIER_NAME, THREADS);
  if constexpr (DIVIDES_K) {
    if (SPLITS > 1) sync_cluster<SPLITS>();
    if (warp >= ROW_WARPS || blockIdx.x % SPLITS != 0) return;
  }
  TileScheduler scheduler(call);
  for (Segment segment; scheduler.next(segment);) {
    const int first_row = segment.first_row + warp * COLUMNS;
    const RowSetup setup(call, call.matrix(lane_id() >= COLUMNS), segment.tokens.expert,
                         first_row + lane_id() % COLUMNS);
    const u32 unfit = setup.unfit_rows();
    if (!segment.is_last) continue;
    repair_rows(call,
                GATED ? (unfit | unfit >> COLUMNS % 32) & ~(ALL_LANES << COLUMNS % 32) : unfit,
                first_row, TileTokens{segment.tokens, call.pair_of_row});
  }
}

__device__ inline void multiply_tiles(const Call& call, const TensorMap& output_map,
                                      SharedMemory& shared, int warp) {
  Multiplier multiplier(shared, warp);
  for (Pipeline<HEADERS> headers(shared.header_barriers);; headers.release_as_lane()) {
    headers.await_filled();
    const TileHeader& header = shared.headers[headers.stage];
    const int chunks = uniform(header.segment.chunks),
              tokens = uniform(header.segment.tokens.count);
    if (chunks == 0) return OutputBox::await_reads();
    multiplier.start_tile(header, warp);
    if (MIN_TOKENS < MIDDLE_TOKENS && tokens <= MIN_TOKENS) {
      multiply_segment<MIN_TOKENS>(call, output_map, shared, header, multiplier, warp, chunks);
    } else if (MIDDLE_TOKENS < TOKENS && tokens <= MIDDLE_TOKENS) {
      multiply_segment<MIDDLE_TOKENS>(call, output_map, shared, header, multiplier, warp, chunks);
    } else {
      multiply_segment<TOKENS>(call, output_map, shared, header, multiplier, warp, chunks);
    }
  }
}

// Meanwhile the fetching warps work out their first tile.
__device__ inline void initialize(SharedMemory& shared) {
  fill_magnitude_table(shared.magnitude_table);
  if (threadIdx.x == 32) Pipeline<STAGES>(shared.input_barriers).initialize(1, WARPS);
  if (threadIdx.x == 64) Pipeline<DEPTH>(shared.weight_barriers).initialize(1, THREADS);
  if (threadIdx.x == 96) {
    Pipeline<HEADERS>(shared.header_barriers).initialize(HEADER_THREADS, THREADS);
    TeamSums::initialize(shared_address(&shared.team_barrier));
    shared.has_unfit_rows = false;
  }
  publish_to_async_readers();
  await_initialization();
}

extern "C" __global__ void __maxnreg__(LAUNCH_REGISTERS) CLUSTER_SHAPE
    mxfp4_stream(const __grid_constant__ Call call, const __grid_constant__ TensorMap weight_map,
                 const __grid_constant__ TensorMap gate_map,
                 const __grid_constant__ TensorMap output_map) {
  if (is_needless(call)) return;
  extern __shared__ __align__(1024) u8 shared_bytes[];
  static_assert(sizeof(SharedMemory) <= SHARED_BYTES);
  SharedMemory& shared = *reinterpret_cast<SharedMemory*>(shared_bytes);
  const int warp = warp_id();
  if (warp >= WARPS) {
    if (threadIdx.x == THREADS) {
      prefetch_map(weight_map);
      if (GATED) prefetch_map(gate_map);
      if (TMA_STORES) prefetch_map(output_map);
    }
    touch_arguments(call);
    give_up_registers<FETCHING_REGISTERS>();
    if (warp == WARPS) {
      copy_weights(call, weight_map, gate_map, shared);
    } else if (warp == WARPS + 1) {
      copy_inputs(call, shared);
    } else {
      describe_tiles(call, shared);
    }
  } else {
    initialize(shared);
    take_registers<REGISTERS>();
    multiply_tiles(call, output_map, shared, warp);
    if (shared.has_unfit_rows) repair_tiles(call, warp);
  }
}
