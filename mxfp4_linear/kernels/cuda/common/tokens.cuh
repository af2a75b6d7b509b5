// From a row of x to what the weights multiply: the router's weight, the residual, the norm, the
// rotation and the scheme. A team of threads shares a token, and each takes whole blocks.
#pragma once
#include "activations.cuh"
#include "routing.cuh"

// An E2M1 value times a power of two is exact in E5M2 over 29 exponents, of which 2^13 is the top.
constexpr int TOP_EXPONENT = 13;
constexpr int WIDEST_SPAN = 28;
// Keeps 2^TOP_EXPONENT / scale finite. Even scale byte 0 lies within the span of this.
constexpr int LOWEST_TOP_SCALE = TOP_EXPONENT;

constexpr float E4M3_MAX = 448, SMALLEST_TOKEN_TOP = 0x1p-100f;

struct Sum {
  __device__ float operator()(float first, float second) const { return first + second; }
};

struct Largest {
  __device__ float operator()(float first, float second) const { return max_or_nan(first, second); }
};

// Of two 16-bit integers at once.
struct LargestHalves {
  __device__ float operator()(float first, float second) const {
    return __uint_as_float(__vmaxu2(__float_as_uint(first), __float_as_uint(second)));
  }
};

template <class Combine>
__device__ inline float reduce_warp(float value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// Magnitudes, NaN included, are in the order of their bits.
__device__ inline float reduce_warp(float magnitude, Largest) {
  return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(magnitude)));
}

__device__ inline float reduce_warp(float halves, LargestHalves) {
  const u32 bits = __float_as_uint(halves);
  const u32 upper = __reduce_max_sync(ALL_LANES, bits),
            lower = __reduce_max_sync(ALL_LANES, u32(u16(bits)));
  return __uint_as_float(upper & 0xFFFF0000 | lower);
}

struct WarpTeam {
  __device__ int first() const { return lane_id(); }
  __device__ int size() const { return 32; }

  template <class Combine>
  __device__ float reduce(int, float value, Combine combine) const {
    return reduce_warp(value, combine);
  }
};

// The quads of a block of threads take TEAMS tokens in turn.
template <int TEAMS>
class BlockTeam {
 public:
  using Meeting = float[2][128];  // a line for each reduction, so that one barrier will do

  __device__ BlockTeam(Meeting& meeting, u32 threads) : meeting(meeting), threads(threads) {}

  __device__ static int number() { return threadIdx.x / 4 % TEAMS; }
  __device__ int first() const {
    if (TEAMS == 1) return threadIdx.x;
    const int index = threadIdx.x / 4 / TEAMS * 4 + lane_in_quad();
    return index < size() ? index : 1 << 30;  // the quads that are left over take nothing
  }
  __device__ int size() const { return threads / 4 / TEAMS * 4; }

  template <class Combine>
  __device__ float reduce(int line, float value, Combine combine) const {
    if constexpr (TEAMS == 1) {
      value = reduce_warp(value, combine);
      if (lane_id() == 0) meeting[line][threadIdx.x / 32] = value;
      __syncthreads();
      return reduce_warp(lane_id() < threads / 32 ? meeting[line][lane_id()] : 0, combine);
    }
    constexpr int GROUP = TEAMS < 8 ? 32 : 4 * TEAMS;  // threads that leave one value for each team
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance < 4 || distance >= 4 * TEAMS) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
      }
    }
    if (threadIdx.x % GROUP == number() * 4) {
      meeting[line][threadIdx.x / GROUP * TEAMS + number()] = value;
    }
    __syncthreads();
    value = 0;
#pragma unroll
    for (int turn = 0; turn < 8; ++turn) {
      const u32 group = turn * 4 + lane_in_quad();
      if (group < threads / GROUP) value = combine(value, meeting[line][group * TEAMS + number()]);
    }
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
  }

 private:
  Meeting& meeting;
  const u32 threads;
};

// The kernel multiplies a token by `factor`, and its sums by `scale`.
struct TokenScale {
  float factor = 1, scale = 1;

  __device__ static TokenScale for_e4m3(float largest, const float* static_scale, int expert) {
    const float wanted = static_scale ? E4M3_MAX * static_scale[expert] : largest;
    const float top = max_or_nan(wanted, SMALLEST_TOKEN_TOP);
    const bool is_finite = __float_as_uint(largest) < 0x7F800000;
    return {__fdiv_rn(E4M3_MAX, top), is_finite ? __fdiv_rn(top, E4M3_MAX) : not_a_number()};
  }

  // From the scale bytes of its blocks. A negative scale marks a wide token, which does not fit.
  __device__ static TokenScale for_e5m2(int top, int bottom) {
    const float scale = top - bottom > WIDEST_SPAN ? -1 : power_of_two(top - 127 - TOP_EXPONENT);
    return {power_of_two(127 + TOP_EXPONENT - top),
            top == NON_FINITE_SCALE ? not_a_number() : scale};
  }
};

// A w4a4 call on float8 operands is followed by the same on bfloat16, which ends here unless the
// first met a wide token.
__device__ inline bool is_needless(const Call& call) {
  if (ROUNDING != Rounding::mxfp4 || OPERAND_TYPE == Type::float8 || !call.has_wide_tokens)
    return false;
  let_next_kernel_start();
  await_previous_kernel();
  return !uniform(*call.has_wide_tokens);
}

constexpr bool WORKS_BY_BLOCK = ROTATE || ROUNDING == Rounding::mxfp4;

enum class Source { input, norm_weight, residual };
constexpr int SOURCES = 1 + NORM + RESIDUAL;

// The start of a token's row.
__device__ inline const u16* row_of(const Call& call, Source source, Token token) {
  if (source == Source::norm_weight) return call.norm_weight;
  return (source == Source::input ? call.x : call.residual) + u64(token.input_row(call)) * call.k;
}

template <bool ACROSS>
struct FromGlobalMemory {
  const Call& call;
  Token token;

  __device__ PackedBlock operator()(Source source, int index) const {
    return PackedBlock::load<ACROSS>(row_of(call, source, token), call.k, index);
  }
};

// Safe before `await_previous_kernel`.
__device__ inline void prefetch_norm_weight(const Call& call) {
  if (NORM && blockIdx.x == 0 && threadIdx.x == 0) {
    prefetch_to_l2(call.norm_weight, 2 * call.k, cache_policy(false));
  }
}

// `load(source, index)` gives a block, and `store(block, index, scale)` takes values that are left
// to be rounded to OPERAND. A team with a thread for every block reads the token only once. Every
// thread of the team calls this, with no blocks if the team has no token. Returns the token's
// scale.
template <Type OPERAND, bool ACROSS = false, class Team, class Load, class Store>
__device__ inline float prepare_token(const Call& call, Token token, const Team& team, int blocks,
                                      bool writes_residual, Load load, Store store) {
  constexpr bool IS_SCALED = ROUNDING == Rounding::float8 || OPERAND == Type::float8;
  static_assert(!(ACROSS && WORKS_BY_BLOCK));
  const bool stays_in_registers = blocks <= team.size();
  const auto for_own_blocks = [&](auto visit) {
#pragma unroll 1
    for (int index = team.first(); index < blocks; index += team.size()) visit(index);
  };

  ActivationBlock block;
  PackedBlock packed, norm_weights;
  const auto fetch = [&](int index, bool is_first_time) {
    packed = load(Source::input, index);
    if constexpr (NORM) norm_weights = load(Source::norm_weight, index);
    if constexpr (RESIDUAL) {
      packed.add(load(Source::residual, index));
      if (is_first_time && writes_residual) {
        packed.store<ACROSS>(call.new_residual + u64(token.index) * call.k, call.k, index);
      }
    }
    if constexpr (WEIGHS_INPUT) {
      block = packed;
      block.multiply(router_weight(call, token.index));
      packed = block.packed();
    }
  };

  float inverse_norm = 0;
  if constexpr (NORM) {
    float squares = 0;
    for_own_blocks([&](int index) {
      fetch(index, true);
      squares += ActivationBlock(packed).sum_of_squares();
    });
    inverse_norm = rsqrtf(__fdividef(team.reduce(0, squares, Sum()), call.k) + call.epsilon);
  }
  const auto transform = [&](int index) {
    if (!(NORM && stays_in_registers)) fetch(index, false);
    if constexpr (NORM) {
      block = packed;
      block.multiply(inverse_norm);
      block.multiply(norm_weights);
      packed = block.packed();
    }
    block = packed;
    return block.apply_scheme();
  };

  TokenScale scale;
  if constexpr (ROUNDING == Rounding::float8) {
    float largest = 0;
    for_own_blocks([&](int index) {
      transform(index);
      largest = max_or_nan(largest, WORKS_BY_BLOCK ? block.largest() : packed.largest());
    });
    scale =
        TokenScale::for_e4m3(team.reduce(1, largest, Largest()), call.input_scale, token.expert);
  } else if constexpr (IS_SCALED) {
    int top = LOWEST_TOP_SCALE, depth = 0;  // the lowest scale byte, counted downwards
    for_own_blocks([&](int index) {
      const int byte = transform(index);
      top = max(top, byte);
      if (byte >= 0) depth = max(depth, NON_FINITE_SCALE - byte);
    });
    const u32 both =
        __float_as_uint(team.reduce(1, __int_as_float(depth << 16 | top), LargestHalves()));
    scale = TokenScale::for_e5m2(u16(both), NON_FINITE_SCALE - (both >> 16));
  }

  for_own_blocks([&](int index) {
    if (!(IS_SCALED && stays_in_registers)) transform(index);
    if (!WORKS_BY_BLOCK) block = packed;  // which took half the registers meanwhile
    if constexpr (ROUNDING == Rounding::float8 && OPERAND != Type::float8) {
      block.multiply(scale.factor);
      block.round_to_e4m3();
    }
    store(block, index, scale);
  });
  return scale.scale;
}
