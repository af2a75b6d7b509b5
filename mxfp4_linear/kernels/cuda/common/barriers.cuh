// Hopper: barriers in shared memory (mbarrier), and the copies of the tensor memory accelerator
// (TMA) that complete on them.
#pragma once
#include "ptx.cuh"

struct alignas(64) TensorMap {
  u8 opaque[128];
};

// Opens an instruction that one lane runs. A branch would hide from the compiler that the warp
// stays together, and cost it the uniform registers.
#define ONE_LANE "{ .reg .pred chosen; elect.sync _|chosen, 0xFFFFFFFF; @chosen "

// TMA and `wgmma` see a thread's stores to shared memory only after this.
__device__ inline void publish_to_async_readers() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ inline void initialize_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

// Each of these counts as one arrival for the whole warp.
__device__ inline void arrive(u32 barrier) {
  asm volatile(ONE_LANE "mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(barrier) : "memory");
}

__device__ inline void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile(ONE_LANE "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1; }" ::"r"(barrier),
               "r"(bytes)
               : "memory");
}

// This counts for each lane. It is for memory that ordinary loads and stores touch, where
// racecheck cannot follow one lane that arrives for all.
__device__ inline void arrive_as_lane(u32 barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void await_phase(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// One lane of the warp starts the copy.
__device__ inline void copy_bytes(u32 destination, const void* source, u32 bytes, u32 barrier) {
  asm volatile(ONE_LANE
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1], %2, [%3]; }" ::"r"(destination),
               "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

// A thread's place in a circle of COUNT stages, each with a barrier for "filled" and one for
// "drained". A new stage counts as drained.
template <int COUNT>
class Pipeline {
 public:
  using Barriers = u64[2 * COUNT];

  __device__ explicit Pipeline(const Barriers& barriers) : barriers(shared_address(barriers)) {}

  __device__ void initialize(int writers, int readers) const {
#pragma unroll
    for (int index = 0; index < COUNT; ++index) {
      initialize_barrier(barriers + index * 16, writers);
      initialize_barrier(barriers + index * 16 + 8, readers);
    }
  }

  __device__ u32 filled() const { return barriers + stage * 16; }
  __device__ u32 drained() const { return filled() + 8; }
  __device__ void await_filled() const { await_phase(filled(), parity); }
  __device__ void await_drained() const { await_phase(drained(), parity ^ 1); }

  __device__ void release() {
    arrive(drained());
    advance();
  }

  __device__ void release_as_lane() {
    arrive_as_lane(drained());
    advance();
  }

  __device__ void advance() {
    if (++stage == COUNT) stage = 0, parity ^= 1;
  }

  u32 stage = 0;

 private:
  const u32 barriers;
  u32 parity = 0;
};
