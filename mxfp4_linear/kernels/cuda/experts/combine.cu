// The last kernel of a block of experts: weighs each token's pairs and adds them in their order.
// Here x is the down projection's output, a row for each pair. A thread takes eight columns of one
// token.
#include "routing.cuh"

constexpr int THREADS = 128;

extern "C" __global__ void __launch_bounds__(THREADS)
    mxfp4_combine(const __grid_constant__ Call call) {
  const u32 pieces = call.n / 8, blocks_per_token = ceil_div(pieces, THREADS);
  const u32 token = blockIdx.x / blocks_per_token;
  const u32 piece = blockIdx.x % blocks_per_token * THREADS + threadIdx.x;
  // The sort and all foreign work end before the down projection lets this start.
  let_next_kernel_start();
  touch_arguments(call);

  constexpr int BATCH = 8;  // loads in flight
  float sums[8] = {};
  for (int first = 0; first < call.top_k; first += BATCH) {
    float weights[BATCH];
    u32 rows[BATCH];
    u32 counted = 0;
#pragma unroll
    for (int slot = 0; slot < BATCH; ++slot) {
      const int pair = token * call.top_k + min(first + slot, call.top_k - 1);
      weights[slot] = WEIGHS_INPUT ? 1 : router_weight(call, pair);
      rows[slot] = output_row_of(call, pair);
      counted |= (expert_of(call, pair) >= 0 && first + slot < call.top_k) << slot;
    }
    await_previous_kernel();
    if (piece >= pieces) return;
    const uint4* source = reinterpret_cast<const uint4*>(call.x) + piece;
    uint4 outputs[BATCH];
#pragma unroll
    for (int slot = 0; slot < BATCH; ++slot) {
      if (counted >> slot & 1) outputs[slot] = source[u64(rows[slot]) * pieces];
    }
#pragma unroll
    for (int slot = 0; slot < BATCH; ++slot) {
      if (!(counted >> slot & 1)) continue;
#pragma unroll
      for (int column = 0; column < 8; ++column) {
        const float value =
            widen<INPUT_TYPE>(word_of(outputs[slot], column / 2) >> column % 2 * 16);
        sums[column] += __fmul_rn(value, weights[slot]);
      }
    }
  }
  const auto pair = [&](int first) { return round_pair<INPUT_TYPE>(sums[first], sums[first + 1]); };
  reinterpret_cast<uint4*>(call.y)[u64(token) * pieces + piece] = {pair(0), pair(2), pair(4),
                                                                   pair(6)};
}
