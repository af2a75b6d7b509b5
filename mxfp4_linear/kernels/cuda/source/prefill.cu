// float8 with many tokens, on Hopper: some warps decode weights into shared memory, and the others
// only multiply. In gemm.cu each warp does both, and its tensor core idles while it decodes.
//
// A persistent block takes tiles of ROWS rows by TOKENS tokens, after prepare_input.cu has prepared
// x. Two warpgroups multiply, each for half of the tokens. Two more decode, taking alternate steps
// of K: one alone cannot keep up. stream_k.cuh shares out the work.
//
// Settings beyond tiling.cuh's: STAGES (steps of x in shared memory) and SPAN (half of TOKENS).
#include "output_box.cuh"
#include "repair.cuh"
#include "stream_k.cuh"
#include "weight_stages.cuh"
#include "wide_tokens.cuh"

static_assert(IS_FLOAT8 && TILES == 2 && ROW_WARPS == 4 && !DIVIDES_K);
constexpr int GROUPS = 2;  // of each role
constexpr int ROLE_WARPS = GROUPS * ROW_WARPS;
// Every thread starts with 128 registers. Two sets of sums take up to 192.
constexpr int DECODING_REGISTERS = 48, MULTIPLYING_REGISTERS = 208;
// With wide tokens the decoding warps stop, and leave theirs to the others.
constexpr int IDLE_REGISTERS = 24, WIDE_REGISTERS = 232;

struct SharedMemory {
  u8 input_stages[STAGES][STAGE_BYTES];
  u8 weight_stages[WeightStages::COUNT][WeightStages::BYTES];
  u8 output_boxes[ROLE_WARPS][OutputBox::BYTES];
  MagnitudeTable magnitude_table;
  InputRing::Barriers barriers;
  bool is_wide;

  __device__ InputRing ring() const { return {shared_address(input_stages), barriers}; }
  __device__ WeightStages weights() const { return WeightStages(shared_address(weight_stages)); }
};

__device__ inline int first_row_of(const Segment& segment, int warp) {
  return segment.first_row + warp % ROW_WARPS * LaneRow::COLUMNS;
}

// A multiplying warpgroup's half of a tile's tokens, which may be none.
__device__ inline TokenRange tokens_of(const Call& call, const Segment& segment, int warp,
                                       bool is_wide = false) {
  const int count = call.tile_tokens / GROUPS;
  const int first = segment.tokens.first + warp / ROW_WARPS * count;
  return {first, min(count, call.tokens - first), is_wide};
}

// The last chunk of K may have only one step.
__device__ inline int steps_of(const Call& call, const Segment& segment) {
  return min(2 * segment.chunks, call.steps() - 2 * segment.first_chunk);
}

__device__ inline void decode_tiles(const Call& call, const TensorMap& input_map,
                                    const SharedMemory& shared, int warp) {
  InputRing ring = shared.ring();
  const WeightStages weights = shared.weights();
  const int row_warp = warp % ROW_WARPS;
  u32 round = warp / ROW_WARPS;  // counts steps, across tiles
  int step = round;
  ring.skip(round);
  TileScheduler scheduler(call);
  for (Segment segment; scheduler.next(segment);) {
    const LaneRow own(call, first_row_of(segment, warp));
    RowSource source = own.source(call);
    const RowSetup setup = own.setup(call);
    const int end = 2 * segment.first_chunk + steps_of(call, segment);
    source.skip_steps(step += 2 * segment.first_chunk);
#pragma unroll 1
    for (; step < end; step += GROUPS, round += GROUPS, ring.skip(GROUPS)) {
      // Once, and before the loads, which the compiler would otherwise put off until after it.
      if (MAY_BE_WIDE && round - STAGES < GROUPS) {
        ring.await_drained();
        if (shared.is_wide) return;
      }
      const PackedStep packed(source);
      source.skip_steps(GROUPS);
      if (call.prefetch_steps && step + GROUPS < end) source.prefetch(lane_in_quad());
      ring.await_drained();
      if (row_warp == 0) {
        if (round < GROUPS) await_previous_kernel();  // which writes x, but not the weights
        ring.request(input_map, segment.tokens.first, call.tile_tokens, step);
      }
      weights.write(round, row_warp, packed, setup.own_level_offset(), shared.magnitude_table);
      ring.fill();
    }
    step -= end;
  }
}

// The stage must be full; the wait for the next one hides behind this one's instructions.
__device__ inline void multiply_step(SpanSums& sums, InputRing& ring, const WeightStages& weights,
                                     u32 round, int group_start, bool is_last) {
  const u32 inputs = ring.address();
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    float step_sums[SPAN / 2];
    begin_wgmmas();
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      wgmma_float8(step_sums, weights.slice(round, word, tile),
                   stage_slice(inputs, word, group_start), word > 0);
    }
    commit_wgmmas();
    InputRing used = ring;
    if (tile == TILES - 1) ring.advance();
    if (tile == TILES - 1 && !is_last) ring.await_filled();
    await_wgmmas<0>();
    if (tile == TILES - 1) used.release();
    promote(sums[tile], step_sums);
  }
}

// Returns whether the warp met a row that needs repair.
template <bool IS_WIDE>
__device__ inline bool multiply_tiles(const Call& call, const TensorMap& output_map,
                                      SharedMemory& shared, int warp) {
  InputRing ring = shared.ring();
  const WeightStages weights = shared.weights();
  const OutputBox box(shared_address(shared.output_boxes[warp]));
  const int group = warp / ROW_WARPS, group_tokens = call.tile_tokens / GROUPS;
  u32 round = 0, unfit_rows = 0;
  TileScheduler scheduler(call);
  for (Segment segment; scheduler.next(segment);) {
    const TokenRange tokens = tokens_of(call, segment, warp, IS_WIDE);
    const int first_row = first_row_of(segment, warp), steps = steps_of(call, segment);
    RowSetup setup = LaneRow(call, first_row).setup(call);
    const TokenScales scales(call, tokens);

    SpanSums sums = {};
    if constexpr (IS_WIDE) {
      using Inputs = WideInputs<128, SPAN>;
      static_assert(GROUPS * Inputs::BYTES <= sizeof shared.input_stages);
      const Inputs inputs(call, tokens, shared_address(shared.input_stages) + group * Inputs::BYTES,
                          1 + group);
      multiply_wide(sums, inputs, LaneRow(call, first_row).source(call), setup, quad_id(), 8,
                    2 * segment.first_chunk, 2 * segment.first_chunk + steps);
      setup = LaneRow(call, first_row).setup(call);  // again, to spare that loop's registers
    } else {
      const u32 end = round + steps;
      ring.await_filled();
#pragma unroll 1
      do {
        multiply_step(sums, ring, weights, round, group * group_tokens, round + 1 == end);
      } while (++round != end);
    }

    if (!SplitSums<ROLE_WARPS, SPAN>::complete(call, segment, warp, sums)) continue;
    if (segment.ends_block) let_next_kernel_start();
    box.write(call, sums, setup.terms(IS_WIDE), scales);
    box.store(output_map, tokens.first, first_row);
    unfit_rows |= setup.unfit_rows();
  }
  box.await_reads();
  return unfit_rows;
}

__device__ inline void repair_tiles(const Call& call, int warp) {
  OutputBox::await_stores();
  TileScheduler scheduler(call);
  for (Segment segment; scheduler.next(segment);) {
    if (!segment.is_last) continue;
    const int first_row = first_row_of(segment, warp);
    const u32 unfit = LaneRow(call, first_row).setup(call).unfit_rows();
    repair_rows(call, GATED ? u16(unfit | unfit >> 16) : unfit, first_row,
                tokens_of(call, segment, warp));
  }
}

// Lets the stages that the decoding warps have begun arrive, and then tells those warps to stop.
__device__ inline void stop_decoding(const Call& call, SharedMemory& shared) {
  InputRing ring = shared.ring();
  int rounds = 0;
  TileScheduler scheduler(call);
  for (Segment segment; rounds < STAGES && scheduler.next(segment);) {
    rounds = min(rounds + steps_of(call, segment), STAGES);
  }
  if (threadIdx.x == 0) shared.is_wide = true;
  ring.await_stages(rounds);
  for (int round = 0; round < rounds; ++round) ring.release();
}

extern "C" __global__ void __launch_bounds__(2 * ROLE_WARPS * 32, 1)
    mxfp4_prefill(const __grid_constant__ Call call, const __grid_constant__ TensorMap input_map,
                  const __grid_constant__ TensorMap output_map) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  SharedMemory& shared = *reinterpret_cast<SharedMemory*>(shared_bytes);
  const InputRing ring = shared.ring();
  if (threadIdx.x == 0) ring.initialize(input_map, ROLE_WARPS, ROW_WARPS), shared.is_wide = false;
  fill_magnitude_table(shared.magnitude_table);
  __syncthreads();

  const int warp = warp_id();
  if (warp >= ROLE_WARPS) {
    give_up_registers<DECODING_REGISTERS>();
    decode_tiles(call, input_map, shared, warp - ROLE_WARPS);
    if (MAY_BE_WIDE) give_up_registers<IDLE_REGISTERS>();
  } else {
    take_registers<MULTIPLYING_REGISTERS>();
    await_previous_kernel();
    bool needs_repair;
    if (WideTokenSearch<32 * ROLE_WARPS>(call).finds_any(call, 3)) {
      stop_decoding(call, shared);
      take_registers<WIDE_REGISTERS>();
      needs_repair = multiply_tiles<MAY_BE_WIDE>(call, output_map, shared, warp);
      give_up_registers<MULTIPLYING_REGISTERS>();
    } else {
      needs_repair = multiply_tiles<false>(call, output_map, shared, warp);
    }
    if (needs_repair) repair_tiles(call, warp);
  }
}
