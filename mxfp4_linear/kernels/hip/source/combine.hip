// y[token] = the sum of its TOP_K experts' outputs, each times its router weight, in their order.

#include "routing.h"

namespace mxfp4 {

using Outputs = Vector<Input, 8>;
constexpr u32 ROW_PIECES = N * sizeof(Input) / sizeof(Outputs);
constexpr u32 GRID_WIDTH = (ROW_PIECES + THREADS - 1) / THREADS;

MXFP4_KERNEL(1) mxfp4_add_terms(const Outputs* terms, Outputs* y, u32 pairs, const Extras extras) {
  const u32 workgroup = __builtin_amdgcn_workgroup_id_x(), token = workgroup / GRID_WIDTH;
  const u32 piece = workgroup % GRID_WIDTH * THREADS + __builtin_amdgcn_workitem_id_x();
  if (piece >= ROW_PIECES) return;
  Vector<float, 8> total = {};
#pragma unroll 8
  for (u32 choice = 0; choice < TOP_K; ++choice) {
    const u32 pair = token * TOP_K + choice;
    auto term = __builtin_convertvector(terms[u64(pair) * ROW_PIECES + piece], Vector<float, 8>);
    if constexpr (!WEIGHS_INPUT) term *= float(extras.top_k_weights[pair]);
    // The row of a pair with no expert was never written.
    total += expert_of(extras.top_k_index, pair, pairs) == NO_EXPERT ? Vector<float, 8>{} : term;
  }
  y[u64(token) * ROW_PIECES + piece] = __builtin_convertvector(total, Outputs);
}

}  // namespace mxfp4
