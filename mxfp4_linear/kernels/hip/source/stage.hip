// Normalize, rotate and round each token once, for the launch that follows. A workgroup takes
// TOKENS of them. Where an expert's input is its own, `tokens` counts pairs, and each gets a
// record.

#include "input.h"
#include "records.h"
#include "routing.h"

namespace mxfp4 {

constexpr int HELD = BLOCKS * TOKENS > THREADS ? 2 : 1;

template <typename Records>
MXFP4_INLINE void stage(const char* x, char* records, u32 tokens, const Extras& extras) {
  Place place = place_of(0, 0, __builtin_amdgcn_workgroup_id_x());
  const u32 first_row = place.token_group * TOKENS;
  if constexpr (ROUTED) {
    place.pair = smaller(first_row + place.lane % TOKENS, tokens);
    place.expert = expert_of(extras.top_k_index, place.pair, tokens) % NO_EXPERT;
  }
  // Memory for records comes in whole groups, so rows past the last token have room too.
  char* const group = records + u64(first_row / Records::GROUP) * Records::GROUP_BYTES;
  const u32 row = first_row % Records::GROUP + place.lane % TOKENS;
  const Window window(group, Records::GROUP_BYTES);
  const TokenLanes<TOKENS> lanes(tokens, place);

  using Source = FreshInput<TOKENS, HELD>;
  Source input(x, extras, tokens, place);
  Source::Loaded held[HELD];
  if constexpr (Source::HOLDS_ALL) input.load_trip(held, 0);
  input.measure(held);
  input.for_each_block(held, [&](const Source::Loaded& loaded, u32 first_block) {
    const Operand operand = input.round<true>(loaded);
    const u32 block = lanes.block(first_block);
    const u32 offset = Records::blocks(row) + block * OPERAND_BYTES;
    window.store_block(block < BLOCKS ? offset : Window::OUTSIDE, operand);
    if (OPERAND_BITS == 4 && block < Records::SCALED_BLOCKS) {
      group[Records::block_scale(row, block)] = operand.scale;
    }
  });
  if constexpr (INPUT_BITS < 16) {
    if constexpr (!DYNAMIC_SCALE) input.share_largest();
    const float scale =
        input.extremes().saw_non_finite() ? __builtin_nanf("") : input.token_scale();
    if (place.wave == 0 && place.lane < TOKENS) {
      *reinterpret_cast<float*>(group + Records::token_scale(row)) = scale;
    }
  }
}

MXFP4_KERNEL(1) mxfp4_stage(const char* x, char* records, u32 tokens, const Extras extras) {
  if constexpr (FOR_GEMM) {
    stage<GemmRecords<BLOCKS>>(x, records, tokens, extras);
  } else {
    stage<DecodeRecords>(x, records, tokens, extras);
  }
}

}  // namespace mxfp4
