// Up to a few hundred tokens, and experts, on Hopper: a persistent, warp-specialized GEMM that runs
// after prepare_input.cu. One warpgroup only fetches, by TMA. Each of the others decodes its own
// rows in registers and multiplies them by the tile's tokens. stream_k.cuh shares out the work.
//
// Settings beyond tiling.cuh's: STAGES (steps of x in shared memory), DEPTH (here in chunks), SPAN
// (the most tokens in one float8 instruction), DECODES_AHEAD (in the float8 loop),
// REGISTERS and FETCHING_REGISTERS (for the two roles), and MIDDLE_TOKENS and FEWEST_TOKENS: the
// heights of the loops for an expert with fewer than TOKENS.
#include "repair.cuh"
#include "stream_step.cuh"
#include "team_sums.cuh"

struct TileTokens : TokenTile {
  const int* pair_of_row;

  __device__ Token at(int index) const {
    return {GROUPED ? pair_of_row[first + index] : first + index, expert};
  }
};

// Copies some tokens of a warpgroup's box to y, in whole lines.
__device__ inline void store_box(const Call& call, const TileHeader& header, u32 box, int group,
                                 int first_token, int tokens) {
  constexpr int PIECES = GROUP_COLUMNS / 8;
  const int piece = threadIdx.x % PIECES;
  const int column = header.segment.first_row + group * GROUP_COLUMNS + piece * 8;
  if (column >= call.n) return;
  constexpr int PASSES = ceil_div(BOX_TOKENS * PIECES, 128);
  const auto token_of = [](int pass) -> int { return (pass * 128 + threadIdx.x % 128) / PIECES; };
  // All loads go first: the compiler would not move one past a store to y.
  uint4 lines[PASSES];
  int rows[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const int token = min(token_of(pass), tokens - 1);
    lines[pass] = shared_at<uint4>(box + token * BOX_LINE_BYTES + piece * 16);
    rows[pass] = header.output_rows[first_token + token];
  }
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    if (token_of(pass) >= tokens) break;
    const uint4 outputs = lines[pass];
    u16* destination = call.y + u64(rows[pass]) * call.n + column;
    if (ALIGNED_N) {
      *reinterpret_cast<uint4*>(destination) = outputs;
    } else {
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        if (column + index < call.n)
          destination[index] = word_of(outputs, index / 2) >> index % 2 * 16;
      }
    }
  }
}

// The sums are those of the tile's tokens from `start` on.
template <int COUNT>
__device__ inline void store_tile(const Call& call, const SharedMemory& shared,
                                  const TileHeader& header, const float (&sums)[TILES][COUNT],
                                  int warp, int start = 0) {
  constexpr int WARP_PIECES = GROUP_COLUMNS / 32;
  const int group = warp / 4, tokens = min(uniform(header.segment.tokens.count) - start, 2 * COUNT);
  const u32 box = shared_address(shared.output_boxes[group]);
  const u32 own_pieces = box + lane_id() % 8 * BOX_LINE_BYTES +
                         (warp % 4 * WARP_PIECES + lane_id() / 8 % WARP_PIECES) * 16;
  RowTerms terms[QUAD_ROWS];
#pragma unroll
  for (int row = 0; row < QUAD_ROWS; ++row) terms[row] = header.terms[stage_row(warp, row)];
#pragma unroll
  for (int first = 0; first < 2 * COUNT; first += BOX_TOKENS) {
    if (first >= tokens) break;
    constexpr int BOX_OCTETS = BOX_TOKENS / 8;
    u32 pairs[BOX_OCTETS][WARP_PIECES];
#pragma unroll
    for (int index = 0; index < BOX_OCTETS; ++index) {
      const int octet = first / 8 + index;
      if (octet >= COUNT / 4) break;
      float2 scales = {1, 1};
      if (SCALES_TOKENS) {
        const float* of_octet = header.token_scales + start + octet * 8;
        scales = *reinterpret_cast<const float2*>(of_octet + lane_in_quad() * 2);
      }
#pragma unroll
      for (int piece = 0; piece < WARP_PIECES; ++piece) {
        const int up = GATED ? 2 * piece : piece, gate = up + GATED;
        const auto output = [&](int odd, float scale) {
          return activate(call, terms[up].finish(sum_at(sums, up, octet, odd), scale),
                          terms[gate].finish(sum_at(sums, gate, octet, odd), scale));
        };
        pairs[index][piece] = round_pair<INPUT_TYPE>(output(0, scales.x), output(1, scales.y));
      }
    }
    sync_threads(1 + group, 128);  // so that the box has been read
#pragma unroll
    for (int index = 0; index < BOX_OCTETS; ++index) {
      if (first / 8 + index >= COUNT / 4) break;
      write_transposed(own_pieces + index * 8 * BOX_LINE_BYTES, pairs[index]);
    }
    sync_threads(1 + group, 128);
    store_box(call, header, box, group % (ROW_WARPS / 4), start + first,
              min(tokens - first, BOX_TOKENS));
  }
}

template <int HEIGHT>
__device__ inline void multiply_segment(const Call& call, const SharedMemory& shared,
                                        const TileHeader& header, Multiplier& multiplier, int warp,
                                        int chunks) {
  float sums[TILES][HEIGHT / 2] = {};
#pragma unroll 1
  do {
    multiplier.add_chunk(sums);
  } while (--chunks);

  // The next kernel's blocks crowd onto the first SMs with room, so it should find them all idle.
  if constexpr (DIVIDES_K) {
    const TeamSums teams(shared_address(shared.inputs), shared_address(&shared.team_barrier), warp);
    teams.exchange(sums);
    let_next_kernel_start();
    if (teams.first_token() >= uniform(header.segment.tokens.count)) return;
    TeamSums::Own own = {};
    teams.add_up(own);
    store_tile(call, shared, header, own, warp, teams.first_token());
  } else if (SplitSums<WARPS, TOKENS>::complete(call, header.segment, warp, sums)) {
    if (uniform(header.segment.ends_block)) let_next_kernel_start();
    store_tile(call, shared, header, sums, warp);
  }
}

__device__ inline void repair_tiles(const Call& call, int warp) {
  constexpr int COLUMNS = OUTPUT_ROWS / ROW_WARPS;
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

__device__ inline void multiply_tiles(const Call& call, SharedMemory& shared, int warp) {
  Multiplier multiplier(shared, warp);
  for (Pipeline<HEADERS> headers(shared.header_barriers);; headers.release_as_lane()) {
    headers.await_filled();
    const TileHeader& header = shared.headers[headers.stage];
    const int chunks = uniform(header.segment.chunks),
              tokens = uniform(header.segment.tokens.count);
    if (chunks == 0) return;
    multiplier.start_tile(header, warp);
    if (FEWEST_TOKENS < MIDDLE_TOKENS && tokens <= FEWEST_TOKENS) {
      multiply_segment<FEWEST_TOKENS>(call, shared, header, multiplier, warp, chunks);
    } else if (MIDDLE_TOKENS < TOKENS && tokens <= MIDDLE_TOKENS) {
      multiply_segment<MIDDLE_TOKENS>(call, shared, header, multiplier, warp, chunks);
    } else {
      multiply_segment<TOKENS>(call, shared, header, multiplier, warp, chunks);
    }
  }
}

extern "C" __global__ void __launch_bounds__(BOUND_THREADS, 1) CLUSTER_SHAPE
    mxfp4_stream(const __grid_constant__ Call call, const __grid_constant__ TensorMap weight_map,
                 const __grid_constant__ TensorMap gate_map) {
  extern __shared__ __align__(1024) u8 shared_bytes[];
  static_assert(sizeof(SharedMemory) <= SHARED_BYTES);
  SharedMemory& shared = *reinterpret_cast<SharedMemory*>(shared_bytes);
  if (threadIdx.x == THREADS) {
    prefetch_map(weight_map);
    if (GATED) prefetch_map(gate_map);
    Pipeline<STAGES>(shared.input_barriers).initialize(1, WARPS);
    Pipeline<DEPTH>(shared.weight_barriers).initialize(1, THREADS);
    Pipeline<HEADERS>(shared.header_barriers).initialize(HEADER_THREADS, THREADS);
    TeamSums::initialize(shared_address(&shared.team_barrier));
    shared.has_unfit_rows = false;
    publish_to_async_readers();
  }
  touch_arguments(call);
  fill_magnitude_table(shared.magnitude_table);
  __syncthreads();

  const int warp = warp_id();
  if (warp >= WARPS) {
    give_up_registers<FETCHING_REGISTERS>();
    if (warp == WARPS) {
      copy_weights(call, weight_map, gate_map, shared);
    } else if (warp == WARPS + 1) {
      copy_inputs(call, shared);
    } else {
      describe_tiles(call, shared);
    }
  } else {
    take_registers<REGISTERS>();
    multiply_tiles(call, shared, warp);
    if (shared.has_unfit_rows) repair_tiles(call, warp);
  }
}
