// Every split of K leaves its sums in memory. The last to arrive adds them all, in their order.
#pragma once

#include "common.h"

namespace mxfp4 {

MXFP4_INLINE void wait_for_memory() { asm volatile("s_waitcnt vmcnt(0)" ::: "memory"); }

// Each XCD has its own L2, so the partial sums need fences at the scope of the whole device. The
// explicit waits do not count on the compiler to put one on either side of the write-back.
MXFP4_INLINE bool is_last_to_arrive(u32* counter, const Place& place) {
  __attribute__((shared)) bool is_last;
  wait_for_memory();
  workgroup_barrier();
  if (place.wave == 0 && place.lane == 0) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
    wait_for_memory();
    // The increment wraps at SPLITS, which leaves the counter zero for the next launch.
    const u32 before =
        __builtin_amdgcn_atomic_inc32(counter, SPLITS - 1, __ATOMIC_RELAXED, "agent");
    is_last = before == SPLITS - 1;
    if (before == SPLITS - 1) __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
    wait_for_memory();
  }
  workgroup_barrier();
  return is_last;
}

}  // namespace mxfp4
