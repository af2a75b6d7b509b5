// Named wrappers for single instructions. Shared memory is addressed by 32-bit offsets.
#pragma once
#include "call.cuh"

// ---- Numbers

__device__ inline float power_of_two(int exponent) {  // from -127, a subnormal, to 127
  return __int_as_float(max((exponent + 127) << 23, 1 << 22));
}

__device__ inline float not_a_number() { return __uint_as_float(0x7FFFFFFF); }

__device__ inline float max_or_nan(float first, float second) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(first), "f"(second));
  return result;
}

__device__ inline float min_or_nan(float first, float second) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(first), "f"(second));
  return result;
}

__device__ inline u32 word_of(uint4 words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// Each nibble of `selector` picks one of the eight bytes. Unlike __byte_perm it masks nothing.
__device__ inline u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// One instruction, which the compiler would otherwise split to simplify the masks that follow.
__device__ inline u32 pick_bits(u32 mask, u32 where_set, u32 where_clear) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;"
      : "=r"(result)
      : "r"(where_set), "r"(where_clear), "r"(mask));
  return result;
}

template <Type TYPE>
__device__ inline float widen(u16 bits) {
  if (TYPE == Type::bfloat16) return __uint_as_float(u32(bits) << 16);
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

__device__ inline float load_float(const void* array, Type type, u32 index) {
  if (type == Type::float32) return static_cast<const float*>(array)[index];
  const u16 bits = static_cast<const u16*>(array)[index];
  return type == Type::float16 ? widen<Type::float16>(bits) : widen<Type::bfloat16>(bits);
}

// These two saturate, and need Ada or Hopper.
__device__ inline u16 round_pair_to_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline u16 round_pair_to_e5m2(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

template <Type TYPE>
__device__ inline u32 round_pair(float low, float high) {
  u32 pair;
  if (TYPE == Type::bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Needs Hopper.
template <Type TYPE>
__device__ inline u32 add_pair(u32 first, u32 second) {
  u32 sum;
  if (TYPE == Type::float16) {
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(first), "r"(second));
  } else {
    asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(sum) : "r"(first), "r"(second));
  }
  return sum;
}

// Of each half, or NaN, with any sign. Needs Hopper.
template <Type TYPE>
__device__ inline u32 larger_magnitudes(u32 first, u32 second) {
  u32 result;
  if (TYPE == Type::float16) {
    asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(result) : "r"(first), "r"(second));
  } else {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(first), "r"(second));
  }
  return result;
}

template <Type TYPE>
__device__ inline u32 multiply_pair(u32 pair, u32 factors) {
  u32 result;
  if (TYPE == Type::float16) {
    asm("mul.f16x2 %0, %1, %2;" : "=r"(result) : "r"(pair), "r"(factors));
  } else {
#if __CUDA_ARCH__ >= 900
    asm("mul.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(pair), "r"(factors));
#else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(pair), "r"(factors), "r"(0x80008000));
#endif
  }
  return result;
}

// ---- Shared memory

__device__ inline u32 shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

template <class Value>
__device__ inline Value& shared_at(u32 address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

// Some of a block's warps meet at a named barrier. Number 0 is `__syncthreads`.
__device__ inline void sync_threads(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Weights that no other block will read leave L2 first, so that x and y stay there.
__device__ inline u64 cache_policy(bool is_read_once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return is_read_once ? first : normal;
}

__device__ inline void copy_16_bytes_async(u32 destination, const void* source, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(destination),
               "l"(source), "l"(policy)
               : "memory");
}

__device__ inline void copy_16_bytes_or_zeros_async(u32 destination, const void* source,
                                                    bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(real ? 16 : 0)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_PENDING>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

// Stores 8 x 8 fragments of 16 bits, transposed. Each lane names where one column of one goes.
__device__ inline void write_transposed(u32 destination, const u32 (&pairs)[1]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(destination),
               "r"(pairs[0])
               : "memory");
}

__device__ inline void write_transposed(u32 destination, const u32 (&pairs)[2]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(destination),
               "r"(pairs[0]), "r"(pairs[1])
               : "memory");
}

__device__ inline void write_transposed(u32 destination, const u32 (&pairs)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(destination),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}

__device__ inline void prefetch_line(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// ---- Overlap with neighbouring kernels: programmatic dependent launch (PDL), from Hopper on.

// Until this returns, the previous kernel of the stream may still be reading and writing.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A kernel's first use of each line of its arguments misses the constant cache. This takes those
// misses before the wait, where they cost nothing.
__device__ inline void touch_arguments(const Call& call) {
  u32 mixed = 0;
#pragma unroll
  for (int word = 0; word < sizeof(Call) / 4 + 15; word += 16) {
    mixed ^= reinterpret_cast<const u32*>(&call)[min(word, int(sizeof(Call) / 4 - 1))];
  }
  if (mixed == ALL_LANES) __nanosleep(0);
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Safe before `await_previous_kernel`, because L2 sees every later write.
__device__ inline void prefetch_to_l2(const void* source, u32 bytes, u64 policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source),
               "r"(bytes), "l"(policy));
#endif
}

// ---- Clusters of blocks. A cluster of one needs no Hopper.

template <int BLOCKS>
__device__ inline void sync_cluster() {
  if constexpr (BLOCKS == 1) {
    __syncthreads();
  } else {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
}

// Waits for the cluster without publishing this block's stores, which would cost a round trip.
__device__ inline void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Publishes only the stores to shared memory, where the compiler can say that.
template <int BLOCKS>
__device__ inline void share_with_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  if constexpr (BLOCKS > 1) {
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    return meet_cluster();
  }
#endif
  sync_cluster<BLOCKS>();
}

__device__ inline u32 address_in_block(u32 address, int rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

template <int BLOCKS>
__device__ inline float4 load_from_block(u32 address, int rank) {
  if constexpr (BLOCKS == 1) {
    return shared_at<float4>(address);
  } else {
    float4 value;
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
                 : "r"(address_in_block(address, rank)));
    return value;
  }
}
