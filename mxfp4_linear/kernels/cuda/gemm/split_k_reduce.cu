// Finishes a call whose splits of K left their sums in scratch memory: adds them in a fixed order,
// and stores y. A warp takes 32 rows of TOKENS tokens, and a lane four rows of every fourth token.
#include "partial_sums.cuh"
#include "repair.cuh"

constexpr int PASSES = TOKENS / 4;

extern "C" __global__ void __launch_bounds__(THREADS)
    mxfp4_split_k_reduce(const __grid_constant__ Call call) {
  const u32 row_tiles = u32(call.n + ROWS - 1) / ROWS;
  const int first_token = blockIdx.x / row_tiles * TOKENS;
  const int tokens = min(TOKENS, call.tokens - first_token);
  const int first_row = blockIdx.x % row_tiles * ROWS + warp_id() * WARP_ROWS;
  const int own_token = lane_id() / 8, own_row = lane_id() % 8 * 4, row = first_row + own_row;
  await_previous_kernel();
  let_next_kernel_start();
  if (first_row >= call.n) return;

  const RowSetup setup(call, first_row);
  float4 totals[PASSES] = {};
#pragma unroll
  for (int split = 0; split < SPLITS; ++split) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int token = first_token + min(own_token + pass * 4, tokens - 1);
      totals[pass] = add(totals[pass], __ldcg(scattered_sums(call, split, token, row)));
    }
  }
  RowTerms terms[4];
#pragma unroll
  for (int index = 0; index < 4; ++index) terms[index] = setup.terms().of_lane(own_row + index);
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const int token = own_token + pass * 4;
    finish_and_store(call, token < tokens, first_token + token, row, {totals[pass], terms},
                     {{}, terms}, 1);
  }
  if (const u32 unfit_rows = setup.unfit_rows()) {
    __syncwarp();
    repair_rows(call, unfit_rows, first_row, TokenRange{first_token, tokens});
  }
}
