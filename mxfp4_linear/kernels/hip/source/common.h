// Types, the shape of the work, and the few hardware calls that every part uses.
// No system header is included, so that hiprtc and a bare clang compile the same text.
#pragma once

#define MXFP4_INLINE __attribute__((device, always_inline)) inline
#define MXFP4_LAMBDA __attribute__((always_inline))
// A kernel of THREADS threads, whose registers leave room for this many waves on a SIMD.
#define MXFP4_KERNEL(WAVES_A_SIMD)                                                 \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(THREADS, THREADS), \
                            amdgpu_waves_per_eu(WAVES_A_SIMD))) void

namespace mxfp4 {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using int32 = int;
using int64 = long long;
using bfloat16 = __bf16;
using float16 = _Float16;
using float32 = float;
template <typename Element, int COUNT>
using Vector = Element __attribute__((ext_vector_type(COUNT)));

enum class Function { none, silu, gelu, gelu_tanh, relu2, silu_step, situ };

// The types, the operation, N, K and the plan, as constants. programs.py lists those that all
// kernels have, and each kernel's module adds its own.
#include "settings.h"

constexpr int LANES = 64;
constexpr int BLOCK = 32;  // elements that share a scale
constexpr int BLOCKS = K / BLOCK;
constexpr int PADDED_BLOCKS = (BLOCKS + 7) / 8 * 8;
constexpr int PADDED_N = (N + 31) / 32 * 32;

// A step is one matrix instruction's worth of K. Each lane holds one block of each operand: lane l
// has row (or token) l % TILE, and block l / TILE of the step.
constexpr int STEP_BLOCKS = LANES / TILE;
constexpr int THREADS = WAVES * LANES;
constexpr int WEIGHTS = GATED ? 2 : 1;  // up, and then the gate

constexpr bool IS_BFLOAT16 = __is_same(Input, bfloat16);
constexpr bool ROUTED = EXPERTS > 0;

// gfx942 has no FP4 instructions. There every scheme multiplies 16-bit values.
#ifdef __gfx950__
constexpr bool HAS_FP4 = true;
#else
constexpr bool HAS_FP4 = false;
#endif
constexpr int OPERAND_BITS = HAS_FP4 ? INPUT_BITS : 16;
constexpr bool DECODES_WEIGHTS = OPERAND_BITS == 16;
// Rounded FP8 values are exact in float16, and FP4 values with their scales in bfloat16.
constexpr bool DECODES_TO_BFLOAT16 = INPUT_BITS == 16 ? IS_BFLOAT16 : INPUT_BITS == 4;

using Words = Vector<u32, 4>;
// Of one tile. The weight is the left operand, so a lane holds outputs of its own token, in quads:
// runs of four consecutive rows.
using Accumulators = Vector<float, TILE * TILE / LANES>;
using Quad = Vector<float, 4>;
constexpr int TILE_QUADS = sizeof(Accumulators) / sizeof(Quad);

// One block of either operand, with its E8M0 scale in the lowest byte if it has one.
template <int BITS>
struct Block {
  Words words[BITS / 4];
  u32 scale;
};

using InputBlock = Block<16>;
using Quantized = Block<4>;
using Operand = Block<OPERAND_BITS>;  // what the weights multiply

struct WeightTensors {
  const char *codes, *scales, *row_ranges;
  const Bias* bias;

  // Of one expert of a stack. See buffer_shapes in weights/packed.py.
  MXFP4_INLINE WeightTensors of_expert(u64 expert) const {
    if constexpr (!ROUTED) return *this;
    return {codes + expert * PADDED_N * PADDED_BLOCKS * sizeof(Words),
            scales + expert * ((N + 255) / 256 * 256) * PADDED_BLOCKS,
            row_ranges + expert * PADDED_N * sizeof(u16), bias + expert * N};
  }
};

// Up to one workgroup's tokens, all of one expert: `count` places of the sorted order.
struct Slot {
  u32 expert, first, count;
};

// The arguments that only some operations have.
struct Extras {
  WeightTensors gate;
  const float* input_scale;
  const char *norm_weight, *residual, *new_residual;
  const Index* top_k_index;
  const RouterWeight* top_k_weights;
  u32* order;  // the pairs, sorted by expert, and then the number of slots
  Slot* slots;
  const float* output_scale;  // the next projection's `input_scale`
  float epsilon;
};

struct Place {
  u32 lane, wave;
  u32 split, row_group, token_group;
  u32 expert, pair;  // with experts: the lane's own. routing.h finds them
};

MXFP4_INLINE Place place_of(u32 split, u32 row_group, u32 token_group) {
  const u32 thread = __builtin_amdgcn_workitem_id_x();
  const u32 wave = __builtin_amdgcn_readfirstlane(thread / LANES);
  __builtin_assume(wave < WAVES);
  return {thread % LANES, wave, split, row_group, token_group};
}

template <typename Number>
MXFP4_INLINE Number smaller(Number first, Number second) {
  return __builtin_elementwise_min(first, second);
}

template <typename Number>
MXFP4_INLINE Number larger(Number first, Number second) {
  return __builtin_elementwise_max(first, second);
}

template <int VALUE>
struct Constant {
  static constexpr int value = VALUE;
};

// A loop whose index is a constant expression: `body` gets Constant<0>, Constant<1> and so on.
template <int COUNT, int INDEX = 0, typename Body>
MXFP4_INLINE void unrolled(Body body) {
  if constexpr (INDEX < COUNT) {
    body(Constant<INDEX>{});
    unrolled<COUNT, INDEX + 1>(body);
  }
}

MXFP4_INLINE u64 lanes_where(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }

template <typename Value>
MXFP4_INLINE Value from_lane(u32 lane, Value value) {
  const int bits = __builtin_amdgcn_ds_bpermute(4 * lane, __builtin_bit_cast(int, value));
  return __builtin_bit_cast(Value, bits);
}

// Keeps the compiler from moving loads down to their first use.
MXFP4_INLINE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// These also hide where a value comes from, so that the compiler keeps it as it is. LLVM
// cannot always move a value to a scalar register, so that one is only for counters of loops.
MXFP4_INLINE u32 in_vector_register(u32 value) {
  asm("" : "+v"(value));
  return value;
}
MXFP4_INLINE u32 in_scalar_register(u32 value) {
  if (__builtin_constant_p(value)) {  // It may share a constant's register with vector code.
    asm("s_mov_b32 %0, %1" : "=s"(value) : "i"(value));
  } else {
    asm("" : "+s"(value));
  }
  return value;
}

// LLVM computes some uniform values, such as quotients, on the vector unit. If one stayed there, so
// would the addresses made from it, and each load would become a loop over the lanes. The builtin
// cannot prevent that, since LLVM drops it for a uniform value.
MXFP4_INLINE u32 to_scalar_unit(u32 value) {
  if (__builtin_constant_p(value)) return value;
  asm("s_nop 0\nv_readfirstlane_b32 %0, %1\ns_nop 4" : "=s"(value) : "v"(value));
  return value;
}

MXFP4_INLINE void workgroup_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

using Lds = __attribute__((address_space(3))) char;

// By the intrinsic's name, since clang 20 has no builtin for it.
__attribute__((device)) void buffer_load_lds(__amdgpu_buffer_rsrc_t, Lds*, int bytes,
                                             int lane_offset, int wave_offset, int offset,
                                             int) __asm("llvm.amdgcn.raw.ptr.buffer.load.lds");

// A stretch of memory past whose end loads give zero and stores do nothing, so that no tail needs a
// branch. Its base is 64 bits wide and belongs to one workgroup, which keeps offsets small in a
// tensor of any size.
class Window {
 public:
  static constexpr u32 OUTSIDE = 1u << 31;

  MXFP4_INLINE Window(const char* base, u32 bytes)
      : resource_(__builtin_amdgcn_make_buffer_rsrc(const_cast<char*>(base), 0, bytes, RAW)) {}

  template <bool READ_ONCE = false>
  MXFP4_INLINE Words load_16_bytes(u32 offset) const {
    return __builtin_amdgcn_raw_buffer_load_b128(resource_, offset, 0, READ_ONCE ? NONTEMPORAL : 0);
  }

  template <int BITS>
  MXFP4_INLINE Block<BITS> load_block(u32 offset) const {
    Block<BITS> block = {};
#pragma unroll
    for (int part = 0; part < BITS / 4; ++part)
      block.words[part] = load_16_bytes(offset + 16 * part);
    return block;
  }

  template <int BITS>
  MXFP4_INLINE void store_block(u32 offset, const Block<BITS>& block) const {
#pragma unroll
    for (int part = 0; part < BITS / 4; ++part) {
      __builtin_amdgcn_raw_buffer_store_b128(block.words[part], resource_, offset + 16 * part, 0,
                                             0);
    }
  }

  // Lane l's bytes land at `target + OFFSET + l * BYTES`, and OFFSET moves the source too. Every
  // lane must be inside the window: what the card writes for the others is not established.
  template <int BYTES, int OFFSET = 0>
  MXFP4_INLINE void load_to_lds(Lds* target, u32 lane_offset, u32 wave_offset) const {
    buffer_load_lds(resource_, target, BYTES, lane_offset, wave_offset, OFFSET, 0);
  }

  template <typename Value>
  MXFP4_INLINE Value load(u32 offset) const {
    if constexpr (sizeof(Value) == 1) {
      return __builtin_amdgcn_raw_buffer_load_b8(resource_, offset, 0, 0);
    } else if constexpr (sizeof(Value) == 2) {
      return __builtin_bit_cast(Value,
                                __builtin_amdgcn_raw_buffer_load_b16(resource_, offset, 0, 0));
    } else {
      return __builtin_bit_cast(Value,
                                __builtin_amdgcn_raw_buffer_load_b32(resource_, offset, 0, 0));
    }
  }

 private:
  static constexpr int RAW = 0x27000;  // the descriptor's last word: 32-bit data, no swizzle
  static constexpr int NONTEMPORAL = 2;
  __amdgpu_buffer_rsrc_t resource_;
};

}  // namespace mxfp4
