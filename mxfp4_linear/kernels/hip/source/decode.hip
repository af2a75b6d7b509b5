// y = activation(round(norm(x)) @ dequantize(W).T + bias) for a few tokens.
//
// A workgroup computes TOKENS x ROWS outputs over one split of K, and its waves divide that split:
//
//   K:  |                split 0                |                split 1                |
//       | wave 0  | wave 1  | wave 2  | wave 3  | wave 0  | wave 1  | wave 2  | wave 3  |
//       |  |  |   |  ROUNDS rounds of FOLD steps
//
// So no two waves of a workgroup load the same weight or round the same activation. With experts, a
// group of tokens is a slot of routing.h, `tokens` counts pairs, and y has a row for each.

#include "decode_output.h"
#include "records.h"
#include "routing.h"

namespace mxfp4 {

// The input that stage.hip has rounded already.
class StagedInput {
  using Records = DecodeRecords;

 public:
  using Loaded = Operand;
  static constexpr bool MEASURES = false, HOLDS_ALL = false, IS_DIRECT = false;

  MXFP4_INLINE StagedInput(const char* records, u32 tokens, const Place& place)
      : lanes_(tokens, place),
        records_(lanes_.window(records, Records::ROW_BYTES)),
        scale_(INPUT_BITS == 16 ? 1 : records_.load<float>(Records::token_scale(lanes_.token()))) {}

  MXFP4_INLINE Loaded load(u32 first_block) const {
    Loaded loaded = records_.load_block<OPERAND_BITS>(
        lanes_.offset(first_block, Records::ROW_BYTES, OPERAND_BYTES));
    if constexpr (OPERAND_BITS == 4) {
      loaded.scale =
          records_.load<u8>(Records::SCALES + lanes_.offset(first_block, Records::ROW_BYTES, 1));
    }
    return loaded;
  }

  MXFP4_INLINE void measure(Loaded (&)[DEPTH]) {}

  template <bool EXACT>
  MXFP4_INLINE Operand round(const Loaded& loaded) const {
    return loaded;
  }

  MXFP4_INLINE float token_scale() const { return scale_; }

  MXFP4_INLINE Extremes extremes() const {
    Extremes extremes;
    extremes.note(__builtin_bit_cast(u32, scale_));
    return extremes;
  }

 private:
  TokenLanes<TOKENS> lanes_;
  Window records_;
  float scale_;
};

template <bool IS_STAGED>
MXFP4_INLINE auto open_input(const char* x, const Extras& extras, u32 tokens, const Place& place) {
  if constexpr (IS_STAGED) {
    return StagedInput(x, tokens, place);
  } else {
    return FreshInput<TOKENS, DEPTH>(x, extras, tokens, place);
  }
}

// Asking for two waves on a SIMD also keeps the sums out of the accumulation registers.
MXFP4_KERNEL(2)
mxfp4_linear(const char* x, const char* codes, const char* scales, const char* row_ranges,
             const Bias* bias, Input* y, u32 tokens, Quad* partials, u32* arrivals,
             const Extras extras) {
  const u32 workgroup = __builtin_amdgcn_workgroup_id_x();
  const u32 index = workgroup % GRID_WIDTH;
  Place place = place_of(index / ROW_GROUPS, index % ROW_GROUPS, workgroup / GRID_WIDTH);
  if (place.split >= SPLITS) return;  // padding; all of its waves leave
  if constexpr (SPLITS > 1) place.row_group = to_scalar_unit(place.row_group);
  if (ROUTED && !match_pairs<TOKENS>(extras.top_k_index, tokens, place)) return;

  const WeightTensors up = WeightTensors{codes, scales, row_ranges, bias}.of_expert(place.expert);
  const WeightTensors gate = extras.gate.of_expert(place.expert);
  Output output(tokens, place);
  output.load_bias(up, gate);
  auto input = open_input<STAGED>(x, extras, tokens, place);
  output.add_waves(WaveProduct<decltype(input)>(input, up, gate, place).compute());
  if (SPLITS == 1 || output.add_splits(partials, arrivals)) output.store(y);
}

}  // namespace mxfp4
