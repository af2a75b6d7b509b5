// Hopper's asynchronous matrix instruction, and what orders it among the others.
#pragma once
#include "call.cuh"
#include "wgmma.h"  // wgmma(sums, weights, inputs, accumulate), written for SPAN by programs.py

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
