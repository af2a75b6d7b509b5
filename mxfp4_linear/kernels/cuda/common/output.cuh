// From float32 sums to y: scale, add the bias, round once and store.
#pragma once
#include "activation_function.cuh"
#include "routing.cuh"
#include "weight_ring.cuh"

// A warp's sums, as the tensor cores leave them: [tile][octet of tokens * 4 + row * 2 + token].
using Accumulators = float[TILES][OCTETS * 4];

template <int COUNT>
__device__ inline float sum_at(const float (&sums)[TILES][COUNT], int row_in_quad, int octet,
                               int odd) {
  return sums[row_in_quad / 2][octet * 4 + row_in_quad % 2 * 2 + odd];
}

__device__ inline float load_bias(const Call& call, const Matrix& matrix, int expert, int row) {
  if (call.bias_type == Type::none || row >= call.n) return 0;
  return load_float(matrix.bias, call.bias_type, call.stacked(expert, row));
}

// The row's power of two comes in two factors, one on each side of the token's, so that no product
// overflows or underflows unless the result does.
struct alignas(16) RowTerms {
  float inner_factor, outer_factor, bias;

  __device__ float finish(float sum, float token_scale) const {
    return __fmaf_rn(sum * inner_factor * token_scale, outer_factor, bias);
  }

  __device__ RowTerms of_lane(int lane) const {
    return {__shfl_sync(ALL_LANES, inner_factor, lane), __shfl_sync(ALL_LANES, outer_factor, lane),
            __shfl_sync(ALL_LANES, bias, lane)};
  }
};

// Each lane loads what one of the warp's rows needs, early, to hide the latency.
class RowSetup {
 public:
  RowSetup() = default;

  __device__ RowSetup(const Call& call, const Matrix& matrix, int expert, int row)
      : range(row < call.n ? matrix.row_ranges[call.stacked(expert, row)] : 0),
        bias(load_bias(call, matrix, expert, row)) {}

  __device__ RowSetup(const Call& call, int first_row, bool is_gate = false, int expert = 0)
      : RowSetup(call, call.matrix(is_gate), expert, first_row + lane_id() % WARP_ROWS) {}

  __device__ int own_level_offset() const { return level_offset(top_scale()); }

  __device__ void level_offsets(int (&offsets)[QUAD_ROWS]) const {
#pragma unroll
    for (int index = 0; index < QUAD_ROWS; ++index) {
      offsets[index] = __shfl_sync(ALL_LANES, own_level_offset(), quad_id() * QUAD_ROWS + index);
    }
  }

  __device__ int top_scale() const { return range & 255; }

  __device__ RowTerms terms() const {
    const int exponent = row_exponent(top_scale());
    const int inner = max(min(exponent, 64), -64);
    return {power_of_two(inner), power_of_two(exponent - inner), bias};
  }

  __device__ void publish(RowTerms* warp_terms) const {
    if (lane_id() < WARP_ROWS) warp_terms[lane_id()] = terms();
  }

  __device__ bool is_unfit() const { return range >> 8 > WIDEST_SPREAD; }

  // A bit for each of the warp's rows that the operand type cannot hold.
  __device__ u32 unfit_rows() const {
    return __ballot_sync(ALL_LANES, lane_id() < WARP_ROWS && is_unfit());
  }

 private:
  u32 range;
  float bias;
};

// A whole tile may be read, since the scratch memory has room past the last token.
__device__ inline float token_scale(const Call& call, int token, int offset = 0) {
  return SCALES_TOKENS ? (call.token_scales + token)[offset] : 1.0f;
}

// The tokens of a dense tile whose input prepare_input.cu has made, or that needed nothing.
struct TokenRange {
  int first, count;

  __device__ Token at(int index) const { return {first + index}; }
  __device__ float scale(const Call& call, int index, int offset = 0) const {
    return token_scale(call, first + index, offset);
  }
};

// Stores one token's outputs from `row` on, at `destination`.
template <int COUNT>
__device__ inline void store_outputs(const Call& call, bool is_live, int row, u16* destination,
                                     const float (&values)[COUNT]) {
  if (ALIGNED_N) {
    struct alignas(2 * COUNT) Pairs {
      u32 at[COUNT / 2];
    } pairs;
#pragma unroll
    for (int pair = 0; pair < COUNT / 2; ++pair) {
      pairs.at[pair] = round_pair<INPUT_TYPE>(values[2 * pair], values[2 * pair + 1]);
    }
    if (is_live && row < call.n) *reinterpret_cast<Pairs*>(destination) = pairs;
  } else {
#pragma unroll
    for (int index = 0; index < COUNT; ++index) {
      const u16 bits = round_pair<INPUT_TYPE>(values[index], 0);
      if (is_live && row + index < call.n) destination[index] = bits;
    }
  }
}

// For a warp that has summed all of K itself. Each column is a constant offset from the lane's
// first, so that its addresses cost next to nothing.
__device__ inline void store_sums(const Call& call, const Accumulators& sums,
                                  const TokenRange& tokens, int first_row,
                                  const RowTerms* warp_terms) {
  RowTerms terms[QUAD_ROWS];
#pragma unroll
  for (int index = 0; index < QUAD_ROWS; ++index)
    terms[index] = warp_terms[quad_id() * QUAD_ROWS + index];
  const int token = tokens.first + lane_in_quad() * 2, row = first_row + quad_id() * QUAD_ROWS;
  const int live_offsets = tokens.count - lane_in_quad() * 2;
  const auto offset_of = [](int column) { return column / 2 * 8 + column % 2; };
  // All loads go first: the compiler would not move one past a store to y.
  float scales[2 * OCTETS];
#pragma unroll
  for (int column = 0; column < 2 * OCTETS; ++column) {
    scales[column] = tokens.scale(call, lane_in_quad() * 2, offset_of(column));
  }
  u16* const corner = call.y + u64(token) * call.n + row;
#pragma unroll
  for (int column = 0; column < 2 * OCTETS; ++column) {
    float values[QUAD_ROWS];
#pragma unroll
    for (int index = 0; index < QUAD_ROWS; ++index) {
      values[index] = activate(
          call, terms[index].finish(sum_at(sums, index, column / 2, column % 2), scales[column]),
          0);
    }
    const int offset = offset_of(column);
    store_outputs(call, offset < live_offsets, row, corner + u64(offset) * call.n, values);
  }
}
