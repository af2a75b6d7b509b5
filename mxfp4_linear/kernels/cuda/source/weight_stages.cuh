// prefill.cu's weights: read from global memory, decoded to float8 and left in shared memory as the
// left operand of `wgmma`. A lane takes one row.
#pragma once
#include "input_ring.cuh"
#include "output.cuh"

// The row of one lane. A warp has 32 rows of the weight, or 16 and the same 16 of the gate.
struct LaneRow {
  static constexpr int COLUMNS = OUTPUT_ROWS / ROW_WARPS;  // of y, for one warp
  Matrix matrix;
  int row;

  __device__ LaneRow(const Call& call, int first_row)
      : matrix(call.matrix(lane_id() >= COLUMNS)), row(first_row + lane_id() % COLUMNS) {}

  __device__ RowSource source(const Call& call) const { return {call, matrix, 0, row}; }
  __device__ RowSetup setup(const Call& call) const { return {call, matrix, 0, row}; }
};

// One step of a lane's row, still packed.
struct PackedStep {
  uint4 codes[4];
  u32 scales[4];

  __device__ explicit PackedStep(const RowSource& source) {
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      scales[block] = source.scales[block * 64];
      codes[block] = source.block_codes(block);
    }
  }
};

// A stage is ROWS lines of 128 bytes, swizzled like x, and is guarded by the barriers of its step's
// x. One instruction takes 64 lines, 16 for each warp, so a warp's two tiles lie 64 lines apart.
class WeightStages {
 public:
  // An even count keeps each stage to one warpgroup. With two writers, racecheck cannot follow the
  // order between them, which runs through the readers.
  static constexpr int COUNT = 4, BYTES = ROWS * STEP;
  static_assert(COUNT >= STAGES);

  // `address` is aligned to 1024 bytes.
  __device__ explicit WeightStages(u32 address)
      : address(address), first_descriptor(uniform(descriptor_address(address))) {}

  // The four blocks are interleaved a word at a time, as prepare_input.cu leaves x.
  __device__ void write(u32 round, int row_warp, const PackedStep& packed, int offset,
                        const uint2* magnitude_table) const {
    const u32 line = lane_id() / 16 * 64 + row_warp * 16 + lane_id() % 16;
    const u32 start = address + round % COUNT * BYTES + line * STEP + line % 8 * 16;
    uint2 magnitudes[4];
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      magnitudes[block] = magnitude_table[block_level(packed.scales[block], offset)];
    }
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint2 bytes[4];
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        bytes[block] = decode_float8(word_of(packed.codes[block], word), magnitudes[block]);
      }
      shared_at<uint4>(start ^ word * 32) = {bytes[0].x, bytes[1].x, bytes[2].x, bytes[3].x};
      shared_at<uint4>(start ^ word * 32 + 16) = {bytes[0].y, bytes[1].y, bytes[2].y, bytes[3].y};
    }
    publish_to_async_readers();
    __syncwarp();
  }

  // Returns the matrix descriptor of what one instruction takes: 32 bytes of each row.
  __device__ u64 slice(u32 round, int index, int tile) const {
    return stage_slice(first_descriptor + round % COUNT * (BYTES / 16), index, tile * 64);
  }

 private:
  const u32 address, first_descriptor;
};
