// Hopper's asynchronous matrix instruction, and what orders it among the others.
#pragma once
#include "barriers.cuh"
#include "tiling.cuh"
#include "weight_decode.cuh"
#include "wgmma.h"  // the instruction itself, which programs.py writes

// A box is TOKENS rows of 128 swizzled bytes. A step takes one of float8, or two of a 16-bit type.
constexpr int BOX_BYTES = TOKENS * 128;
constexpr int BOXES = IS_FLOAT8 ? 1 : 2;
constexpr int STAGE_BYTES = BOXES * BOX_BYTES;

// A matrix descriptor counts in units of 16 bytes, within the block's own shared memory.
__device__ inline u32 descriptor_address(u32 address) { return (address & 0x3FFFF) / 16; }

// Returns the matrix descriptor of what one instruction takes from a stage: 32 bytes of each row.
__device__ inline u64 stage_slice(u32 stage_address, int index) {
  constexpr u64 SWIZZLE_128_BYTES = 1ull << 62, OCTET_STRIDE = u64(1024 / 16) << 32;
  return SWIZZLE_128_BYTES | OCTET_STRIDE |
         stage_address + (index / 4 * BOX_BYTES + index % 4 * 32) / 16;
}

// A warp-specialized kernel moves registers from some of its warpgroups to the others.
template <int COUNT>
__device__ inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
__device__ inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

__device__ inline void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_wgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int STILL_PENDING>
__device__ inline void await_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_PENDING) : "memory");
}

// These stop the compiler from moving the use of a register across the fences and waits above.
__device__ inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

template <int COUNT>
__device__ inline void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int index = 0; index < COUNT; ++index) pin(sums[index]);
}

__device__ inline void pin(u32 (&weights)[4]) {
#pragma unroll
  for (int index = 0; index < 4; ++index) asm volatile("" : "+r"(weights[index])::"memory");
}

// ---- 16-bit operands

// Decodes one word of one of the quad's rows into the fragments that `add_block` takes.
__device__ inline void decode_strided_word(u32 (&fragments)[2][TILES][4], int row, u32 word,
                                           u32 multiplier) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    fragments[pair / 2][row / 2][pair % 2 * 2 + row % 2] =
        decode_strided_pair(word, pair, multiplier);
  }
}

// Starts the two instructions of each tile for 32 elements of K, and waits for those before them.
template <int COUNT>
__device__ inline void add_block(float (&sums)[TILES][COUNT], u32 (&fragments)[2][TILES][4],
                                 u32 stage, int block) {
#pragma unroll
  for (int index = 0; index < 2 * TILES; ++index) pin(fragments[index / TILES][index % TILES]);
  begin_wgmmas();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      wgmma(sums[tile], fragments[half][tile], stage_slice(stage, block * 2 + half), true);
    }
  }
  commit_wgmmas();
  await_wgmmas<1>();
}

template <int COUNT>
__device__ inline void await_sums(float (&sums)[TILES][COUNT]) {
  await_wgmmas<0>();
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) pin(sums[tile]);
}

// ---- float8 operands

// Decodes one word of each of a tile's two rows into one instruction's fragment.
__device__ inline void decode_float8_word(u32 (&fragment)[4], const uint4 (&words)[2],
                                          const uint2 (&magnitudes)[2], int word) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const uint2 bytes = decode_float8(word_of(words[row], word), magnitudes[row]);
    fragment[row] = bytes.x, fragment[row + 2] = bytes.y;
  }
  pin(fragment);
}
