// List the pairs by expert in `order`, and cut each expert's into slots of TOKENS.
//
// A workgroup takes one expert. It counts every expert's pairs, which gives its place in both
// tables, and then lists its own. So workgroups share nothing, and the sort is stable.

#include "quantize.h"
#include "records.h"
#include "routing.h"

namespace mxfp4 {

constexpr int HELD = 4;  // loads in flight

// Each wave has its own run of pairs. `visit` gets a pair and its expert in each lane.
template <typename Visit>
MXFP4_INLINE void for_each_pair(const Index* top_k_index, u32 pairs, const Place& place,
                                Visit visit) {
  const u32 trips = (pairs + HELD * THREADS - 1) / (HELD * THREADS);
#pragma nounroll
  for (u32 trip = 0; trip < trips; ++trip) {
    const u32 first = (place.wave * trips + trip) * HELD * LANES + place.lane;
    u32 experts[HELD];
#pragma unroll
    for (int part = 0; part < HELD; ++part) {
      experts[part] = expert_of(top_k_index, first + part * LANES, pairs);
    }
#pragma unroll
    for (int part = 0; part < HELD; ++part) visit(first + part * LANES, experts[part]);
  }
}

MXFP4_INLINE u32 sum_of_lanes(u32 value, u32 lane) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2)
    value += from_lane(lane ^ distance, value);
  return value;
}

MXFP4_INLINE u32 slots_for(u32 count) { return (count + TOKENS - 1) / TOKENS; }

// Where the first GEMM rounds its own output, its workgroups each write only a part of a record.
// This writes what is no one's part. Any of them may later make the token's scale NaN.
MXFP4_INLINE void start_record(char* records, u32 row, float scale) {
  using Records = GemmRecords<BLOCKS>;
  *reinterpret_cast<float*>(records + Records::token_scale(row)) = scale;
#pragma unroll
  for (u32 block = BLOCKS; block < Records::SCALED_BLOCKS && OPERAND_BITS == 4; ++block) {
    records[Records::block_scale(row, block)] = 0;
  }
}

MXFP4_KERNEL(1) mxfp4_sort_pairs(const char*, char* records, u32 pairs, const Extras extras) {
  __attribute__((shared)) u32 counts[EXPERTS], of_waves[WAVES];
  const Place place = place_of(0, 0, 0);
  const u32 expert = __builtin_amdgcn_workgroup_id_x(), thread = __builtin_amdgcn_workitem_id_x();
  for (u32 other = thread; other < EXPERTS; other += THREADS) counts[other] = 0;
  workgroup_barrier();

  u32 own = 0;
  for_each_pair(extras.top_k_index, pairs, place, [&](u32, u32 other) {
    if (other != NO_EXPERT) __atomic_fetch_add(&counts[other], 1, __ATOMIC_RELAXED);
    own += __builtin_popcountll(lanes_where(other == expert));
  });
  if (place.lane == 0) of_waves[place.wave] = own;
  workgroup_barrier();

  u32 first = 0, first_slot = 0;
  for (u32 other = place.lane; other < expert; other += LANES) {
    first += counts[other];
    first_slot += slots_for(counts[other]);
  }
  first = sum_of_lanes(first, place.lane), first_slot = sum_of_lanes(first_slot, place.lane);
  const u32 count = counts[expert];
  for (u32 slot = thread; slot < slots_for(count); slot += THREADS) {
    const u32 before = slot * TOKENS;
    extras.slots[first_slot + slot] = {expert, first + before,
                                       smaller<u32>(count - before, TOKENS)};
  }
  if (expert == EXPERTS - 1 && thread == 0) extras.order[pairs] = first_slot + slots_for(count);
  if (own == 0) return;

  const float scale = STATIC_SCALE ? TokenScale::fixed(extras.output_scale[expert]).value() : 1;
  u32 next = first + sum_of_lanes(place.lane < place.wave ? of_waves[place.lane] : 0, place.lane);
  for_each_pair(extras.top_k_index, pairs, place, [&](u32 pair, u32 other) {
    const u64 owners = lanes_where(other == expert);
    const u32 row = next + __builtin_popcountll(owners & ((1ull << place.lane) - 1));
    if (other == expert) {
      extras.order[row] = pair;
      if constexpr (STARTS_RECORDS) start_record(records, row, scale);
    }
    next += __builtin_popcountll(owners);
  });
}

}  // namespace mxfp4
