// One block of activations to the operand of a matrix instruction, under any scheme.
#pragma once

#include "software.h"

namespace mxfp4 {

constexpr bool ROUNDS_DIRECTLY = OPERAND_BITS == 4 && IS_BFLOAT16 && !ROTATE;

// Unless EXACT, blocks that `extremes` calls tiny may come out wrong.
template <bool EXACT, int BITS = OPERAND_BITS>
MXFP4_INLINE Block<BITS> round_block(const InputBlock& block, const TokenScale& scale,
                                     Extremes& extremes) {
  if constexpr (STATIC_SCALE) extremes.note(largest_magnitude(block));
  if constexpr (BITS == 4) {
    return ROUNDS_DIRECTLY && !EXACT ? quantize_directly(block, extremes)
                                     : quantize_through_floats(block, extremes);
  } else if constexpr (BITS == 8) {
    return quantize_to_float8(block, scale.factor());
  } else if constexpr (INPUT_BITS == 4) {
    return software::round_to_fp4(block, extremes);
  } else if constexpr (INPUT_BITS == 8) {
    return software::round_to_float8(block, scale.factor());
  } else {
    const Floats floats = rotated_if_asked(block);
    const auto rounded = ROTATE ? block_of([&](int index) { return floats.pair(index); }) : block;
    return HAS_FP4 ? rounded : software::in_decoded_order(rounded);
  }
}

}  // namespace mxfp4
