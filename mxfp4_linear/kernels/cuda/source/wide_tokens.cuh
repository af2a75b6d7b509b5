// w4a4 on float8 operands, when a token's blocks lie too far apart for E5M2.
//
// prepare_input.cu then scales each block of that token by itself, and the whole call takes this
// loop, which widens x to bfloat16 on its way into shared memory. That is exact, and costs a small
// factor however many tokens are wide.
#pragma once
#include "output.cuh"
#include "wgmma.cuh"

constexpr bool MAY_BE_WIDE = IS_FLOAT8 && ROUNDING == Rounding::mxfp4;

// The first COUNT threads of the block look at the tokens' scales, after prepare_input.cu has
// ended.
template <int COUNT>
class WideTokenSearch {
 public:
  // Only starts a load, so that other work can hide its latency.
  __device__ explicit WideTokenSearch(const Call& call)
      : scale(MAY_BE_WIDE ? call.token_scales[min(threadIdx.x, call.tokens - 1)] : 0) {}

  __device__ bool finds_any(const Call& call, int barrier) const {
    if (!MAY_BE_WIDE) return false;
    u32 is_wide = 0;
    // Every thread makes the same trips, or the main loop would lose its uniform registers.
#pragma unroll 4
    for (int first = COUNT; first < call.tokens; first += COUNT) {
      is_wide |= call.token_scales[min(first + threadIdx.x, call.tokens - 1)] < 0;
    }
    is_wide |= scale < 0;
    asm volatile(
        "{ .reg .pred any; setp.ne.u32 any, %0, 0; bar.red.or.pred any, %1, %2, any;"
        "selp.u32 %0, 1, 0, any; }"
        : "+r"(is_wide)
        : "r"(barrier), "n"(COUNT)
        : "memory");
    return uniform(is_wide);
  }

 private:
  const float scale;
};

// The threads that share some tokens, and their shared memory: a box of bfloat16 for each half of a
// step, and a third where the next step waits as it was prepared. A warp widens what it has copied.
template <int THREAD_COUNT, int HEIGHT>
class WideInputs {
 public:
  static constexpr int BYTES = 3 * HEIGHT * 128;

  __device__ WideInputs(const Call& call, TokenRange tokens, u32 boxes, int barrier)
      : call(call),
        tokens(tokens),
        boxes(boxes),
        barrier(barrier),
        first_piece(
            kept_in_register((tokens.first + copied_token()) * call.steps() * 8 + lane_in_quad())),
        copy_target(kept_in_register(waiting(copied_token(), lane_in_quad()))),
        own_bytes(kept_in_register(waiting(own_token(0), threadIdx.x % 2 * 2))),
        own_line(kept_in_register(boxes + own_token(0) * 128 +
                                  (threadIdx.x % 2 * 4 ^ own_token(0) % 8) * 16)) {}

  // Tokens past the last keep old bytes, whose sums are dropped.
  __device__ void request(int step, int half, bool wanted) const {
    const uint4* source = reinterpret_cast<const uint4*>(call.scratch) + (first_piece + step * 8);
    __syncwarp();
#pragma unroll
    for (int copy = 0; copy < 2 * PASSES; ++copy) {
      const int later = copy / 2 * THREAD_COUNT / 2 + copy % 2 * 8;
      if (!wanted || later >= tokens.count - copied_token()) continue;
      copy_16_bytes_or_zeros_async(copy_target + (half * HEIGHT + later) * 64,
                                   source + u32(later * 8 * call.steps()) + half * 4, true);
    }
    commit_copies();
  }

  __device__ void load_exponents(int step) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const u32 line = min(tokens.first + own_token(pass), call.tokens - 1) * call.steps() + step;
      exponents[pass] = __ldca(reinterpret_cast<const u32*>(call.block_scales) + line);
    }
  }

  // A thread takes eight elements of each of the step's four blocks, for each of its tokens.
  __device__ void widen(int half) const {
    await_copies<1>();
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int later = pass * THREAD_COUNT / 2;
      if (later + THREAD_COUNT / 2 > HEIGHT && own_token(pass) >= HEIGHT) break;
      const uint4 low = shared_at<uint4>(own_bytes + (half * HEIGHT + later) * 64);
      const uint4 high = shared_at<uint4>((own_bytes ^ 16) + (half * HEIGHT + later) * 64);
      u32 factors[4];
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        factors[block] = max(pick_bytes(exponents[pass], 0, 0x4440 + block) * 0x800080, 0x400040);
      }
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        // As in weight_decode.cuh, the bits of an E5M2 value are its bfloat16 times 2^-112.
        const auto pair = [&](int block) {
          // The selector also fills the byte above each with its sign.
          const u32 bytes =
              pick_bytes(word_of(low, block), word_of(high, block), 0xC480 + index * 0x1111);
          const u32 bits = bytes << 5 & 0x8FE08FE0;
          return multiply_pair<Type::bfloat16>(multiply_pair<Type::bfloat16>(bits, 0x77807780),
                                               factors[block]);
        };
        shared_at<uint4>((own_line ^ index * 16) + (half * HEIGHT + later) * 128) = {
            pair(0), pair(1), pair(2), pair(3)};
      }
    }
    publish_to_async_readers();
  }

  __device__ void meet() const { sync_threads(barrier, THREAD_COUNT); }
  __device__ u32 box(int half) const { return boxes + half * HEIGHT * 128; }

 private:
  static constexpr int PASSES = ceil_div(2 * HEIGHT, THREAD_COUNT);
  __device__ static int own_token(int pass) {
    return (pass * THREAD_COUNT + threadIdx.x % THREAD_COUNT) / 2;
  }
  __device__ static int copied_token() { return threadIdx.x % THREAD_COUNT / 32 * 16 + quad_id(); }
  // The XOR spreads a quarter warp's reads over all banks.
  __device__ u32 waiting(u32 token, int piece) const {
    return box(2) + token * 64 + (piece ^ token / 2 % 2) * 16;
  }

  const Call& call;
  const TokenRange tokens;
  const u32 boxes;
  const int barrier;
  const u32 first_piece, copy_target, own_bytes, own_line;
  u32 exponents[PASSES];
};

// Adds some steps to the sums, which then lack only their row's terms. Each lane brings one row and
// its setup, and a quad's rows are those of `first_lane` and of every `lane_stride`-th after it.
template <int COUNT, class Inputs>
__device__ inline void multiply_wide(float (&sums)[TILES][COUNT], Inputs inputs, RowSource own_row,
                                     const RowSetup& setup, int first_lane, int lane_stride,
                                     int first_step, int end_step) {
  // Each half's loads start after the fence of the half before, which would wait for them.
  uint2 next_words[QUAD_ROWS];
  int next_scales[QUAD_ROWS];
  const auto load = [&](int step, int half) {
    if (half == 0) inputs.load_exponents(step);
#pragma unroll
    for (int row = 0; row < QUAD_ROWS; ++row) {
      const RowSource source = own_row.of_lane(first_lane + row * lane_stride);
      next_words[row] = source.half_block_codes(step * 4 + lane_in_quad(), half);
      if (half == 0) next_scales[row] = source.block_scale(step * 4 + lane_in_quad());
    }
    if (half == 1) own_row.prefetch(min(step + 3, end_step - 1) * 4 + lane_in_quad());
  };
  inputs.request(first_step, 0, true), inputs.request(first_step, 1, true);
  load(first_step, 0);
#pragma unroll 1
  for (int step = first_step; step < end_step; ++step) {
    u32 multipliers[QUAD_ROWS];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      inputs.widen(half);
      inputs.request(step + 1, half, step + 1 < end_step);
      uint2 words[QUAD_ROWS];
#pragma unroll
      for (int row = 0; row < QUAD_ROWS; ++row) {
        words[row] = next_words[row];
        if (half == 1) continue;
        const int top = __shfl_sync(ALL_LANES, setup.top_scale(), first_lane + row * lane_stride);
        multipliers[row] =
            pair_multiplier(min(max(next_scales[row] + 254 - max(top, 128), 0), 254));
      }
      load(min(step + half, end_step - 1), 1 - half);
      if (half == 1) await_sums(sums);  // so that the first box is free after the barrier
      inputs.meet();
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        u32 fragments[2][TILES][4];
#pragma unroll
        for (int row = 0; row < QUAD_ROWS; ++row) {
          decode_strided_word(fragments, row, block ? words[row].y : words[row].x,
                              multipliers[row]);
        }
        if constexpr (MAY_BE_WIDE) {
          add_block(sums, fragments, descriptor_address(inputs.box(half)), block);
        }
      }
    }
    await_sums(sums);
  }
}
