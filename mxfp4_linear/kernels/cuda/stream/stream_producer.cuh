// stream.cu's shared memory, and the warps that fill it: one copies weights, one copies x, and two
// describe the next tile, so that the multiplying warps never wait for global memory.
#pragma once
#include "output.cuh"
#include "stream_k.cuh"
#include "wgmma.cuh"

// A chunk of ROWS rows, as weights/layout.py orders it. With a gate, its rows are the second half.
// TMA swizzles the codes: each 16 bytes of a line move by the line's number.
struct alignas(1024) WeightStage {
  u8 codes[ROWS * CHUNK / 2];
  u8 scales[ROWS / 32][K_WARPS * SCALE_TILE_BYTES];
};

struct TileHeader {
  Segment segment;  // with no chunks after the block's last
  RowTerms terms[ROWS];
  u8 top_scales[ROWS];
  alignas(8) float token_scales[TOKENS];
};

constexpr int GROUP_COLUMNS = 4 * OUTPUT_ROWS / ROW_WARPS;  // of y, for one warpgroup
constexpr int BOX_TOKENS = TMA_STORES || TOKENS < 32 ? TOKENS : 32;
constexpr int BOX_LINE_BYTES = 2 * GROUP_COLUMNS + (TMA_STORES ? 0 : 16);
constexpr int HEADERS = 2, HEADER_THREADS = 64;

struct SharedMemory {
  u8 inputs[STAGES][K_WARPS][STAGE_BYTES];
  WeightStage weights[DEPTH];
  u8 output_boxes[WARPS / 4][BOX_TOKENS * BOX_LINE_BYTES];
  TileHeader headers[HEADERS];
  MagnitudeTable magnitude_table;
  Pipeline<STAGES>::Barriers input_barriers;
  Pipeline<DEPTH>::Barriers weight_barriers;
  Pipeline<HEADERS>::Barriers header_barriers;
  u64 team_barrier;
  int has_unfit_rows;
};

constexpr bool IS_DEEP = FEW_TOKENS || GROUPED && IS_FLOAT8;  // the ring, with all spare memory

// Each role comes here once, from its own code.
__device__ inline void await_initialization() { sync_threads(0, THREADS + 128); }

// Where the weights of a segment's rows lie. The first lanes each copy 32 rows' scales.
class TileWeights {
 public:
  __device__ TileWeights(const Call& call, const TensorMap& weight_map, const TensorMap& gate_map,
                         const Segment& segment)
      : call(call),
        maps{&weight_map, &gate_map},
        policy(cache_policy(call.reads_weights_once)),
        first_tile(call.stacked(segment.tokens.expert, segment.first_row) / 16) {
    constexpr int SCALE_TILES = OUTPUT_ROWS / 32;  // of each matrix
    const int row = min(segment.first_row + lane_id() % SCALE_TILES * 32, call.padded_n() - 32);
    scales = call.matrix(lane_id() >= SCALE_TILES).scales +
             call.stacked_scales(segment.tokens.expert, row) / 32 * call.padded_k();
  }

  __device__ void prefetch(int chunk) const {
#pragma unroll
    for (int is_gate = 0; is_gate <= GATED; ++is_gate) {
      asm volatile(ONE_LANE
                   "cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint "
                   "[%0, {0, %1, %2}], %3; }" ::"l"(maps[is_gate]),
                   "r"(chunk * CHUNK / 16), "r"(first_tile), "l"(policy));
    }
    if (lane_id() < ROWS / 32) prefetch_to_l2(scales + chunk * CHUNK, scale_bytes(chunk), policy);
    __syncwarp();
  }

  __device__ void copy(int chunk, WeightStage& stage, u32 barrier) const {
    arrive_expecting(barrier, sizeof stage.codes + ROWS / 32 * scale_bytes(chunk));
#pragma unroll
    for (int is_gate = 0; is_gate <= GATED; ++is_gate) {
      asm volatile(ONE_LANE
                   "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                   ".L2::cache_hint [%0], [%1, {0, %2, %3}], [%4], %5; }" ::"r"(
                       shared_address(stage.codes) + is_gate * OUTPUT_ROWS * CHUNK / 2),
                   "l"(maps[is_gate]), "r"(chunk * CHUNK / 16), "r"(first_tile), "r"(barrier),
                   "l"(policy)
                   : "memory");
    }
    if (lane_id() < ROWS / 32) {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
          "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(stage.scales[lane_id()])),
          "l"(scales + chunk * CHUNK), "r"(scale_bytes(chunk)), "r"(barrier), "l"(policy)
          : "memory");
    }
    __syncwarp();
  }

 private:
  // 32 rows have a byte for each element of K. Past its end the codes are zero, under any scale.
  __device__ u32 scale_bytes(int chunk) const {
    return K_WARPS == 1 ? CHUNK : min(CHUNK, int(call.padded_k()) - chunk * CHUNK);
  }

  const Call& call;
  const TensorMap* const maps[2];
  const u64 policy;
  const u32 first_tile;
  const u8* scales;
};

// If this kernel starts early, it can only prefetch (`prefetch_steps` chunks) until it has waited,
// unless chain.py has found that nothing can be writing the weights. Otherwise prepare_input.cu
// lets it start after all earlier work, and does not write weights or the table of tiles.
__device__ inline void copy_weights(const Call& call, const TensorMap& weight_map,
                                    const TensorMap& gate_map, SharedMemory& shared) {
  Pipeline<DEPTH> pipeline(shared.weight_barriers), oldest = pipeline;
  TileScheduler scheduler(call);
  Segment segment;
  bool is_live = scheduler.next(segment);
  bool must_wait = call.starts_early() && !(FEW_TOKENS && call.follows_our_call);
  await_initialization();
  for (int requested = 0, landed = 0; is_live;
       is_live = scheduler.next(segment), must_wait = false) {
    const TileWeights weights(call, weight_map, gate_map, segment);
    const int first = segment.first_chunk, end = first + segment.chunks;
    if (must_wait) {
#pragma unroll 1
      for (int chunk = first; chunk < min(first + call.prefetch_steps, end); ++chunk) {
        weights.prefetch(chunk);
      }
      await_previous_kernel();
    }
#pragma unroll 1
    for (int chunk = first; chunk < end; ++chunk, pipeline.advance()) {
      // While the ring first fills, more would delay the loads of prepare_input.cu.
      if (IS_DEEP && ++requested - landed > (requested <= DEPTH ? 2 : IN_FLIGHT)) {
        oldest.await_filled(), oldest.advance(), ++landed;
      }
      pipeline.await_drained();
      weights.copy(chunk, shared.weights[pipeline.stage], pipeline.filled());
    }
  }
}

// Only the tile's own tokens are copied. The rest of a stage keeps old bytes, whose sums are
// dropped.
__device__ inline void copy_inputs(const Call& call, SharedMemory& shared) {
  Pipeline<STAGES> pipeline(shared.input_barriers);
  TileScheduler scheduler(call);
  Segment segment;
  bool is_live = scheduler.next(segment);
  await_initialization();
  await_previous_kernel();
  if (GROUPED || FEW_TOKENS) let_next_kernel_start();  // otherwise in `multiply_segment`
  const u32 line_bytes = call.prepared_rows * 128;
  for (; is_live; is_live = scheduler.next(segment)) {
    const u32 bytes = segment.tokens.count * 128;
    const u8* source = call.scratch + u64(segment.tokens.first) * 128 +
                       u64(segment.first_chunk * (CHUNK / STEP) * BOXES) * line_bytes;
#pragma unroll 1
    for (int step = 0; step < 2 * segment.chunks; ++step, pipeline.advance()) {
      pipeline.await_drained();
      arrive_expecting(pipeline.filled(), K_WARPS * BOXES * bytes);
#pragma unroll
      for (int box = 0; box < K_WARPS * BOXES; ++box) {
        copy_bytes(shared_address(shared.inputs[pipeline.stage]) + box * BOX_BYTES,
                   source + u64(box / BOXES * 2 * BOXES + box % BOXES) * line_bytes, bytes,
                   pipeline.filled());
      }
      // Each team has two consecutive steps of a chunk.
      source += u64(step % 2 ? 2 * K_WARPS - 1 : 1) * BOXES * line_bytes;
    }
  }
}

// All loads start before the first is used, since each may queue behind megabytes of weights.
__device__ inline bool describe_tile(const Call& call, const Segment& segment, TileHeader& header) {
  constexpr int OWN_ROWS = ceil_div(ROWS, HEADER_THREADS);
  constexpr int OWN_TOKENS = ceil_div(TOKENS, HEADER_THREADS);
  const auto own = [](int index) { return index * HEADER_THREADS + threadIdx.x % HEADER_THREADS; };
  const auto matrix = [&](int index) { return call.matrix(own(index) >= OUTPUT_ROWS); };
  const auto row = [&](int index) { return segment.first_row + own(index) % OUTPUT_ROWS; };
  if (call.starts_early()) {
#pragma unroll
    for (int index = 0; index < OWN_ROWS; ++index) {
      if (row(index) < call.n) prefetch_line(matrix(index).row_ranges + row(index));
    }
    await_previous_kernel();
  }
  RowSetup setups[OWN_ROWS];
#pragma unroll
  for (int index = 0; index < OWN_ROWS; ++index) {
    setups[index] = RowSetup(call, matrix(index), segment.tokens.expert, row(index));
  }
  await_previous_kernel();
  float scales[OWN_TOKENS];
#pragma unroll
  for (int index = 0; index < OWN_TOKENS; ++index) {
    const int token = segment.tokens.first + min(own(index), segment.tokens.count - 1);
    scales[index] = token_scale(call, token);
  }

  bool has_unfit_rows = false;
#pragma unroll
  for (int index = 0; index < OWN_ROWS; ++index) {
    header.terms[own(index)] = setups[index].terms();
    header.top_scales[own(index)] = setups[index].top_scale();
    has_unfit_rows |= setups[index].is_unfit();
  }
#pragma unroll
  for (int index = 0; index < OWN_TOKENS; ++index) {
    if (own(index) >= TOKENS) break;
    header.token_scales[own(index)] = scales[index];
    if (MAY_BE_WIDE && scales[index] < 0) *call.has_wide_tokens = 1;
  }
  return has_unfit_rows;
}

__device__ inline void describe_tiles(const Call& call, SharedMemory& shared) {
  Pipeline<HEADERS> pipeline(shared.header_barriers);
  TileScheduler scheduler(call);
  for (bool is_live = true, is_first = true, has_unfit_rows = false; is_live; pipeline.advance()) {
    Segment segment = {};
    is_live = scheduler.next(segment);
    if (is_first) await_initialization(), is_first = false;
    TileHeader& header = shared.headers[pipeline.stage];
    pipeline.await_drained();
    if (threadIdx.x % HEADER_THREADS == 0) header.segment = segment;
    if (is_live) has_unfit_rows |= describe_tile(call, segment, header);
    if (!is_live && has_unfit_rows) atomicOr(&shared.has_unfit_rows, 1);
    arrive_as_lane(pipeline.filled());
  }
}
