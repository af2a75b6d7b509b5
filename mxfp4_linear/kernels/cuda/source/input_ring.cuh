// Hopper: a team's queue of x tiles, filled by the tensor copy engine and read by `wgmma`.
#pragma once
#include "weight_decode.cuh"

struct alignas(64) TensorMap {
  u8 opaque[128];
};

// A box is TOKENS rows of 128 swizzled bytes. A step takes one of float8, or two of a 16-bit type.
constexpr int BOX_BYTES = TOKENS * 128;
constexpr int BOXES = IS_FLOAT8 ? 1 : 2;
constexpr int STAGE_BYTES = BOXES * BOX_BYTES;

// Opens an instruction that one lane runs. A branch would hide from the compiler that the warp
// stays together, and cost it the uniform registers.
#define ONE_LANE "{ .reg .pred chosen; elect.sync _|chosen, 0xFFFFFFFF; @chosen "

// The copy engine and `wgmma` see a thread's stores to shared memory only after this.
__device__ inline void publish_to_async_readers() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A matrix descriptor counts in units of 16 bytes, within the block's own shared memory.
__device__ inline u32 descriptor_address(u32 address) { return (address & 0x3FFFF) / 16; }

class InputRing {
 public:
  // `stages` is aligned to 1024 bytes, as the swizzle needs.
  __device__ InputRing(u32 stages, u32 barriers) : stages(stages), barriers(barriers) {}

  // One thread calls this, and then the block synchronizes. A stage is full once its copy has
  // arrived and each of `writing_warps` has called `fill`.
  __device__ void initialize(const TensorMap& map, int reading_warps, int writing_warps = 0) const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
    for (int stage = 0; stage < STAGES; ++stage) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(filled(stage)),
                   "r"(1 + writing_warps));
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(drained(stage)), "r"(reading_warps));
    }
    publish_to_async_readers();
  }

  // One warp starts the copy for use number `round`, once the stage's previous use has ended.
  // What lies past the end of x arrives as zeros, but slowly, so the map's box is only `tokens`
  // high. The rest of the stage keeps old bytes, whose sums are dropped.
  __device__ void request(const TensorMap& map, u32 round, int first_token, int tokens,
                          int step) const {
    const u32 stage = round % STAGES;
    await_drained(round);
    asm volatile(ONE_LANE
                 "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1; }" ::"r"(filled(stage)),
                 "r"(tokens * BOXES * 128)
                 : "memory");
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      asm volatile(
          ONE_LANE
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
          "[%0], [%1, {%2, %3}], [%4]; }" ::"r"(stages + stage * STAGE_BYTES + box * BOX_BYTES),
          "l"(&map), "r"((step * BOXES + box) * 128), "r"(first_token), "r"(filled(stage))
          : "memory");
    }
  }

  // A new barrier counts as drained.
  __device__ void await_drained(u32 round) const {
    await_phase(drained(round % STAGES), (round / STAGES + 1) & 1);
  }

  __device__ void fill(u32 round) const { arrive(filled(round % STAGES)); }

  // The stage's address, as a matrix descriptor takes it.
  __device__ u32 address(u32 round) const {
    return descriptor_address(stages + round % STAGES * STAGE_BYTES);
  }

  // Returns that address once the stage is full.
  __device__ u32 await(u32 round) const {
    await_phase(filled(round % STAGES), round / STAGES & 1);
    return address(round);
  }

  // Returns the matrix descriptor of what one instruction takes: 32 bytes of each token.
  __device__ static u64 slice(u32 stage_address, int index, int first_token = 0) {
    constexpr u64 SWIZZLE_128_BYTES = 1ull << 62, OCTET_STRIDE = u64(1024 / 16) << 32;
    return SWIZZLE_128_BYTES | OCTET_STRIDE |
           stage_address + (index / 4 * BOX_BYTES + first_token * 128 + index % 4 * 32) / 16;
  }

  // Every warp calls this when its instructions have finished reading the stage.
  __device__ void release(u32 round) const { arrive(drained(round % STAGES)); }

 private:
  __device__ u32 filled(int stage) const { return barriers + stage * 16; }
  __device__ u32 drained(int stage) const { return barriers + stage * 16 + 8; }

  __device__ static void arrive(u32 barrier) {
    asm volatile(ONE_LANE "mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(barrier) : "memory");
  }

  __device__ static void await_phase(u32 barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
  }

  const u32 stages, barriers;
};
