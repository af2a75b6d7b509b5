// Hopper: a warp's place in a queue of x tiles, which TMA fills and `wgmma` reads.
#pragma once
#include "wgmma.cuh"

class InputRing : public Pipeline<STAGES> {
 public:
  // `stages` is aligned to 1024 bytes, as the swizzle needs.
  __device__ InputRing(u32 stages, const Barriers& barriers) : Pipeline(barriers), stages(stages) {}

  // One thread calls this, and then the block synchronizes.
  __device__ void initialize(const TensorMap& map, int reading_warps) const {
    prefetch_map(map);
    Pipeline::initialize(1, reading_warps);
    publish_to_async_readers();
  }

  // One warp starts the copy, after `await_drained`.
  // What lies past the end of x arrives as zeros, but slowly, so the map's box is only `tokens`
  // high. The rest of the stage keeps old bytes, whose sums are dropped.
  __device__ void request(const TensorMap& map, int first_token, int tokens, int step) const {
    arrive_expecting(filled(), tokens * BOXES * 128);
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      asm volatile(
          ONE_LANE
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
          "[%0], [%1, {%2, %3}], [%4]; }" ::"r"(stages + stage * STAGE_BYTES + box * BOX_BYTES),
          "l"(&map), "r"((step * BOXES + box) * 128), "r"(first_token), "r"(filled())
          : "memory");
    }
  }

  // The stage's address, as a matrix descriptor takes it.
  __device__ u32 address() const { return descriptor_address(stages) + stage * (STAGE_BYTES / 16); }

 private:
  const u32 stages;
};
