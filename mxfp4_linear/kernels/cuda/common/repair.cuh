// The slow, general sum, for a row whose scales lie too far apart for the operand type. Dispatch
// keeps such layers away, but a captured graph can outlive its weights. It overwrites what the
// tensor cores gave, so the result never depends on dispatch's guess.
#pragma once
#include "output.cuh"
#include "tokens.cuh"

__device__ inline float code_value(u32 code) {
  return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * power_of_two(126);
}

// The whole warp computes one sum, in float64 because a weight may not fit float32.
__device__ inline float exact_sum(const Call& call, const Matrix& matrix, Token token, int row) {
  const RowSource source(call, matrix, token.expert, row);
  double sum = 0;
  const float token_scale = prepare_token<Type::float32>(
      call, token, WarpTeam(), call.k / BLOCK, false, FromGlobalMemory<false>{call, token},
      [&](ActivationBlock& inputs, int block, TokenScale) {
        if (ROTATE && ROUNDING == Rounding::none) inputs = inputs.packed();
        const uint4 words = source.block_codes(block);
        double block_sum = 0;
#pragma unroll
        for (int index = 0; index < BLOCK; ++index) {
          const float weight = code_value(word_of(words, index / 8) >> index % 8 * 4);
          block_sum += double(inputs.values[index]) * weight;
        }
        sum += block_sum * power_of_two(source.block_scale(block) - 127);
      });
#pragma unroll
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  return float(sum * token_scale) + load_bias(call, matrix, token.expert, row);
}

// `unfit_rows` has a bit for each row from `first_row` on. The ordinary stores to these outputs
// must be complete. Call it after a kernel's last tile: inside their loop it makes the compiler
// spill sums.
template <class Tokens>
__device__ inline void repair_rows(const Call& call, u32 unfit_rows, int first_row,
                                   const Tokens& tokens) {
#pragma unroll 1
  for (; unfit_rows; unfit_rows &= unfit_rows - 1) {
    const int row = first_row + __ffs(unfit_rows) - 1;
#pragma unroll 1
    for (int index = 0; index < tokens.count; ++index) {
      const Token token = tokens.at(index);
      float up = 0, gate = 0;
#pragma unroll 1
      for (int is_gate = GATED; is_gate >= 0; --is_gate) {
        gate = up;
        up = exact_sum(call, call.matrix(is_gate), token, row);
      }
      const u16 bits = round_pair<INPUT_TYPE>(activate(call, up, gate), 0);
      if (lane_id() == 0) call.y[u64(token.output_row(call)) * call.n + row] = bits;
    }
  }
}
