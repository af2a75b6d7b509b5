// Prepares x once for a `wgmma` kernel, as tokens.cuh describes, and writes the operand type.
// A block of threads takes one token at a time, and writes a row for each of its pairs.
//
// Setting: TILED, for stream.cu. Its input is [line of 128 bytes][token], already swizzled, so that
// any number of tokens are one plain copy. gemm.cu reads [token][line] by a tensor map.
#include "tokens.cuh"

constexpr int MAX_THREADS = NORM ? 512 : 1024;  // a norm needs more registers
constexpr bool ACROSS = !WORKS_BY_BLOCK;        // see PackedBlock

__device__ inline u32 four_float8(const float* values, float factor) {
  const auto pair = [factor](float low, float high) -> u32 {
    low = __fmul_rn(low, factor), high = __fmul_rn(high, factor);
    return ROUNDING == Rounding::mxfp4 ? round_pair_to_e5m2(low, high)
                                       : round_pair_to_e4m3(low, high);
  };
  return pair(values[0], values[1]) | pair(values[2], values[3]) << 16;
}

// One round of a transposition within the quad. Whole warps come here.
template <int APART>
__device__ inline void trade(u32 (&words)[8], int lanes) {
  const bool is_upper = lane_in_quad() & lanes;
#pragma unroll
  for (int low = 0; low < 8; ++low) {
    if (low & APART) continue;
    u32 &first = words[low], &second = words[low + APART];
    const u32 received = __shfl_xor_sync(ALL_LANES, is_upper ? first : second, lanes);
    first = is_upper ? received : first;
    second = is_upper ? second : received;
  }
}

// Each lane of a quad decodes its own block of weights, and `wgmma` takes four bytes from each lane
// in turn. So each of a line's eight pieces has one word of each of the step's four blocks. A lane
// stores two pieces for each of its LINES, and a pair of lanes always stores a whole sector.
template <class Rows>
__device__ inline void store_interleaved(const Call& call, Rows for_each_row, u32 step,
                                         const ActivationBlock& block, float factor) {
  constexpr int LINES = OPERAND_TYPE == Type::float8 ? 1 : 2, PART_WORDS = 2 * LINES;
  const u32 lane = lane_in_quad();
#pragma unroll
  for (int half = 0; half < LINES; ++half) {
    u32 words[8];
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const int word = ACROSS ? index % 4 * PART_WORDS + half * 2 + index / 4 : half * 8 + index;
      words[index] = LINES == 1 ? four_float8(block.values + word * 4, factor)
                                : block.strided_pair<OPERAND_TYPE>(word / 4, word % 4);
    }
    u32 line = step * LINES + half, piece = lane, apart = 4;
    if constexpr (ACROSS) {
      trade<4>(words, 1);
      const u32 in_step = lane / 2 * 2 * PART_WORDS + half * 2 + lane % 2;
      line = step * LINES + in_step / 8, piece = in_step % 8, apart = PART_WORDS;
    } else {
      trade<1>(words, 1), trade<2>(words, 2);
    }
    for_each_row([&](u32 row) {
      const u64 place = line * call.prepared_rows + row;
      uint4* pieces = reinterpret_cast<uint4*>(call.scratch) + place * 8;
      const u32 swizzled = piece ^ row % 8;
      pieces[swizzled] = {words[0], words[1], words[2], words[3]};
      pieces[swizzled ^ apart] = {words[4], words[5], words[6], words[7]};
    });
  }
}

template <class Rows>
__device__ inline void store_block(const Call& call, Rows for_each_row, u32 index,
                                   const ActivationBlock& block, float factor) {
  if constexpr (TILED) {
    store_interleaved(call, for_each_row, index / 4, block, factor);
  } else {
    for_each_row([&](int row) {
      u16* start = reinterpret_cast<u16*>(call.scratch) + u64(row) * call.k;
      block.packed<OPERAND_TYPE>().store<ACROSS>(start, call.k, index);
    });
  }
}

// A block's loads stop while it reduces and stores, so it pulls a later block's token into L2.
__device__ inline void prefetch_token(const Call& call, int token) {
  if (FOLLOWS_GATE_UP || token >= call.tokens || threadIdx.x > RESIDUAL) return;
  const u16* row = row_of(call, threadIdx.x ? Source::residual : Source::input, {token});
  prefetch_to_l2(row, 2 * call.k, cache_policy(true));
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    mxfp4_prepare_input(const __grid_constant__ Call call) {
  __shared__ BlockTeam<1>::Meeting meetings[2];
  if (is_needless(call)) return;
  prefetch_norm_weight(call);
  touch_arguments(call);
  // A kernel that reads its weights at once may start only when all foreign work has ended.
  if (FOLLOWS_GATE_UP || TILED && call.starts_early()) let_next_kernel_start();
  await_previous_kernel();
  let_next_kernel_start();

  const int blocks = call.input_steps * 4;
  const int whole_warps = (blocks + 31) & ~31;            // for the shuffles
  const int copies = GROUPED ? call.pairs_per_token : 1;  // at most 32
  for (int first = blockIdx.x * copies, turn = 0; first < call.tokens;
       first += gridDim.x * copies, turn ^= 1) {
    prefetch_token(call, first + call.prefetch_distance);
    // Only a static scale needs the expert, and waiting for it would delay x.
    const Token token = {first, GROUPED && call.input_scale ? max(expert_of(call, first), 0) : 0};
    const int lane_row = GROUPED ? call.row_of_pair[first + min(lane_id(), copies - 1)] : first;
    const float scale = prepare_token<OPERAND_TYPE, ACROSS>(
        call, token, BlockTeam<1>(meetings[turn], blockDim.x), whole_warps, true,
        FromGlobalMemory<ACROSS>{call, token},
        [&](const ActivationBlock& block, int index, TokenScale scale) {
          const auto for_each_row = [&](auto visit) {
#pragma unroll 1
            for (int copy = 0; copy < copies; ++copy) {
              const int row = GROUPED ? __shfl_sync(ALL_LANES, lane_row, copy) : first;
              if (row >= 0 && index < blocks) visit(row);
            }
          };
          store_block(call, for_each_row, index, block, scale.factor);
        });
    if (threadIdx.x < copies && lane_row >= 0) call.token_scales[lane_row] = scale;
  }

  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (OPERAND_TYPE == Type::float8 && ROUNDING == Rounding::mxfp4 && thread == 0)
    *call.has_wide_tokens = 0;
#pragma unroll 1
  for (int flag = thread; flag < call.flag_count; flag += gridDim.x * blockDim.x) {
    call.flags[flag] = 0;
  }
}
