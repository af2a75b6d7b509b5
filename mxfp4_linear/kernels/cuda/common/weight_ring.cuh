// A warp's private queue of weights: asynchronous copies fill it DEPTH steps ahead of their use.
// No other warp reads it, so it needs no barrier. weights/layout.py describes the source.
//
// A warp owns TILES tiles of 16 rows. Which row plays which row of a fragment is ours to choose:
// each quad takes consecutive rows, so that its outputs for one token make a single store.
#pragma once
#include "tiling.cuh"
#include "weight_decode.cuh"

constexpr int TILE_STEP_BYTES = 16 * STEP / 2;
constexpr int SCALE_TILE_BYTES = 256;  // 32 rows by two steps
constexpr int SLOT_BYTES = TILES * TILE_STEP_BYTES + SCALE_TILE_BYTES;
constexpr int RING_BYTES = DEPTH * SLOT_BYTES;

// Where a block of a row lies in a slot: as in memory, but for an XOR within each line of 128
// bytes. That keeps both ways of reading (a block for each lane of a quad, or one block for all)
// free of bank conflicts. A line must stay whole, or each 16 bytes of it become a request of their
// own to L2, which halves the bandwidth.
__device__ inline u32 slot_offset(u32 row, u32 block) {
  const u32 block_bits = QUAD_ROWS == 4 ? block : block % 2 + block / 2 * 4;
  return row / 16 * TILE_STEP_BYTES + block * 256 + (row % 16 ^ block_bits ^ row / 8) * 16;
}

// The offset of a sum of two rows and two blocks, from the offsets of the parts. With the second a
// constant, most of it folds into the instruction.
__device__ inline u32 combine_offsets(u32 lane_part, u32 constant_part) {
  return (lane_part ^ constant_part % 128) + constant_part / 128 * 128;
}

// The global memory behind one row. A row past the last reads the last again.
struct RowSource {
  const u8* codes;   // of its first block
  const u8* scales;  // likewise

  __device__ RowSource(const Call& call, const Matrix& matrix, int expert, int wanted_row) {
    const u32 row = min(wanted_row, call.padded_n() - 1);
    codes = matrix.codes + call.stacked(expert, row) / 16 * 8 * call.padded_k() + row % 16 * 16;
    scales = matrix.scales + call.stacked_scales(expert, row) / 32 * call.padded_k() +
             (row % 16 * 4 + row % 32 / 16);
  }

  __device__ uint4 block_codes(u32 block) const {
    return __ldcg(reinterpret_cast<const uint4*>(codes + block * 256));
  }
  __device__ int block_scale(u32 block) const {
    return __ldca(scales + (block / 8 * SCALE_TILE_BYTES + block % 4 * 64 + block % 8 / 4 * 2));
  }
};

// The global memory behind a warp's rows.
struct WeightSource {
  const u8* codes;
  const u8* scales;
  u32 tile_bytes;
  u64 policy;

  // A warp past the last row reads the last rows again, and its sums are dropped.
  __device__ WeightSource(const Call& call, int first_row, bool is_gate = false, int expert = 0) {
    const u32 row = min(first_row, call.padded_n() - WARP_ROWS);
    policy = cache_policy(call.reads_weights_once);
    tile_bytes = call.padded_k() * 8;
    codes = call.matrix(is_gate).codes + u64(call.stacked(expert, row) / 16) * tile_bytes;
    scales = call.matrix(is_gate).scales + call.stacked_scales(expert, row) / 32 * call.padded_k();
  }

  __device__ void prefetch(int first_step, int steps) const {
    if (lane_id() != 0 || steps <= 0) return;
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const u8* start = codes + tile * tile_bytes + first_step * TILE_STEP_BYTES;
      prefetch_to_l2(start, steps * TILE_STEP_BYTES, policy);
    }
    const int scale_tiles = (first_step + steps + 1) / 2 - first_step / 2;
    prefetch_to_l2(scales + first_step / 2 * SCALE_TILE_BYTES, scale_tiles * SCALE_TILE_BYTES,
                   policy);
  }
};

class WeightRing {
 public:
  // With `block_per_lane`, `codes` counts blocks from the lane's own; otherwise from the first.
  // `address` is a multiple of 128.
  __device__ WeightRing(u32 address, bool block_per_lane)
      : start(address),
        slot(address),
        codes_target(kept_in_register(address + slot_offset(lane_id() % 16, lane_id() / 16))),
        scales_target(kept_in_register(address + TILES * TILE_STEP_BYTES + lane_id() * 16)),
        lane_bytes(kept_in_register(lane_id() * 16)),
        read_offset(kept_in_register(
            slot_offset(quad_id() * QUAD_ROWS, block_per_lane ? lane_in_quad() : 0))) {}

  // Refills the current slot, if `wanted`, and moves on to the next.
  __device__ void request(const WeightSource& source, u32 step, bool wanted) {
    __syncwarp();
    if (wanted) {
      const u8* codes = source.codes + (step * TILE_STEP_BYTES + lane_bytes);
#pragma unroll
      for (int copy = 0; copy < 2 * TILES; ++copy) {
        const int tile = copy / 2, half = copy % 2;
        copy_16_bytes_async(combine_offsets(codes_target, slot_offset(tile * 16, half * 2)),
                            codes + tile * source.tile_bytes + half * TILE_STEP_BYTES / 2,
                            source.policy);
      }
      if (lane_bytes < SCALE_TILE_BYTES) {
        copy_16_bytes_async(scales_target,
                            source.scales + (step / 2 * SCALE_TILE_BYTES + lane_bytes),
                            source.policy);
      }
    }
    commit_copies();
    const int ahead =
        slot == start + RING_BYTES - SLOT_BYTES ? SLOT_BYTES - RING_BYTES : SLOT_BYTES;
    slot += ahead, codes_target += ahead, scales_target += ahead;
  }

  __device__ void await_slot() const {
    await_copies<DEPTH - 1>();
    __syncwarp();
  }

  __device__ uint4 codes(int row_in_quad, int block = 0) const {
    return shared_at<uint4>(slot + combine_offsets(read_offset, slot_offset(row_in_quad, block)));
  }

  // Gives each lane of a quad the levels of its own block, one for each of the quad's rows.
  __device__ void levels(int first_row, int step, const int (&offsets)[QUAD_ROWS],
                         u32 (&result)[QUAD_ROWS]) const {
    struct alignas(4 * QUAD_ROWS) Words {
      u32 of_row[QUAD_ROWS];
    };
    const int row = first_row + quad_id() * QUAD_ROWS;
    const u32 address = slot + TILES * TILE_STEP_BYTES + lane_in_quad() * 64 + row % 16 * 4;
    const Words words = shared_at<Words>(address);
    const u32 selector = 0x4440 + (step & 1) * 2 + (row >> 4 & 1);
#pragma unroll
    for (int index = 0; index < QUAD_ROWS; ++index) {
      result[index] = block_level(pick_bytes(words.of_row[index], 0, selector), offsets[index]);
    }
  }

 private:
  const u32 start;
  u32 slot;
  // Whole addresses, and not offsets from `slot`: CUDA 13.0 emits an illegal instruction for a copy
  // with a cache policy whose target adds a uniform register.
  u32 codes_target, scales_target;
  const u32 lane_bytes, read_offset;
};
