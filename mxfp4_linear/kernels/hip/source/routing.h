// Deal (token, expert) pairs into slots, each with one expert and up to a workgroup's tokens.
// A pair's number is its place in `top_k_index`. A pair whose expert does not exist is in no slot.
#pragma once

#include "common.h"

namespace mxfp4 {

constexpr u32 NO_EXPERT = EXPERTS;

MXFP4_INLINE u32 expert_of(const Index* top_k_index, u32 pair, u32 pairs) {
  const u64 index = int64(top_k_index[smaller(pair, pairs - 1)]);
  return pair < pairs && index < EXPERTS ? index : NO_EXPERT;
}

// With no sort, each pair has a slot. That of an expert's first pair takes COUNT of them, and so
// on. Returns false, in every wave, if this slot takes none. A lane with no pair gets the number
// `pairs`.
template <int COUNT>
MXFP4_INLINE bool match_pairs(const Index* top_k_index, u32 pairs, Place& place) {
  constexpr int PARTS = (MAX_PAIRS + LANES - 1) / LANES;
  const u32 slot = place.token_group;
  u32 experts[PARTS + !PARTS];
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    experts[part] = expert_of(top_k_index, part * LANES + place.lane, pairs);
  }
  place.expert = to_scalar_unit(expert_of(top_k_index, slot, pairs));
  if (place.expert == NO_EXPERT) return false;

  u32 earlier = 0, taken = 0;
  place.pair = pairs;
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    const bool is_same = experts[part] == place.expert,
               is_earlier = part * LANES + place.lane < slot;
    earlier += __builtin_popcountll(lanes_where(is_same && is_earlier));
#pragma nounroll
    for (u64 left = lanes_where(is_same && !is_earlier); left; left &= left - 1, ++taken) {
      if (place.lane % COUNT == taken) place.pair = part * LANES + __builtin_ctzll(left);
    }
  }
  return earlier % COUNT == 0;
}

}  // namespace mxfp4
