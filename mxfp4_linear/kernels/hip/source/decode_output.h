// Add up the waves' sums through LDS and the splits' through memory, always in the same order.
#pragma once

#include "activation.h"
#include "decode_loop.h"
#include "split_k.h"

namespace mxfp4 {

// After the exchange, wave w owns quads w, w + WAVES and so on of every lane, in up and then in the
// gate.
constexpr int QUADS = ROW_TILES * TILE_QUADS;
constexpr int OWNED_QUADS = (QUADS + WAVES - 1) / WAVES;
constexpr int ALL_QUADS = WEIGHTS * QUADS;
constexpr int ALL_OWNED_QUADS = WEIGHTS * OWNED_QUADS;

// Write-through leaves nothing in the L2 for the end of the kernel to flush.
template <typename Bits, typename Value>
MXFP4_INLINE void store_output(Input* address, Value value) {
  if constexpr (WRITE_THROUGH) {
    __atomic_store_n(reinterpret_cast<Bits*>(address), __builtin_bit_cast(Bits, value),
                     __ATOMIC_RELAXED);
  } else {
    *reinterpret_cast<Value*>(address) = value;
  }
}

class Output {
 public:
  MXFP4_INLINE Output(u32 tokens, const Place& place)
      : place_(place),
        token_(ROUTED ? place.pair : place.token_group * TOKENS + place.lane % TILE),
        has_outputs_(place.lane % TILE < TOKENS && token_ < tokens &&
                     (QUADS >= WAVES || place.wave < QUADS)) {}

  // Early, so that the end of the kernel does not wait for memory.
  MXFP4_INLINE void load_bias(const WeightTensors& up, const WeightTensors& gate) {
    if constexpr (HAS_BIAS) {
#pragma unroll
      for (int index = 0; index < 4 * ALL_OWNED_QUADS; ++index) {
        const u32 row = first_row(index / 4 % OWNED_QUADS) + index % 4;
        bias_[index] = bias_of_row(index < 4 * OWNED_QUADS ? up : gate, row);
      }
    }
  }

  MXFP4_INLINE void add_waves(const WaveAccumulators& sums) {
    __attribute__((shared)) Quad exchange[WAVES][ALL_QUADS][LANES];
#pragma unroll
    for (int quad = 0; quad < ALL_QUADS; ++quad) {
      const Accumulators& tile = sums.tiles[quad / TILE_QUADS];
      const int first = quad % TILE_QUADS * 4;
      exchange[place_.wave][quad][place_.lane] =
          Quad{tile[first], tile[first + 1], tile[first + 2], tile[first + 3]};
    }
    workgroup_barrier();
    if (!has_outputs_) return;
#pragma unroll
    for (int owned = 0; owned < ALL_OWNED_QUADS; ++owned) {
      totals_[owned] = exchange[0][quad_index(owned)][place_.lane];
#pragma unroll
      for (int wave = 1; wave < WAVES; ++wave) {
        totals_[owned] += exchange[wave][quad_index(owned)][place_.lane];
      }
    }
  }

  // Every split leaves its sums in memory. The last to arrive adds them all, and returns true.
  MXFP4_INLINE bool add_splits(Quad* partials, u32* arrivals) {
    const u32 tile = place_.token_group * ROW_GROUPS + place_.row_group;
    Quad* const tile_partials = partials + u64(tile) * SPLITS * ALL_QUADS * LANES;
    const auto partial = [&](u32 split, int owned) -> Quad& {
      return tile_partials[(split * ALL_QUADS + quad_index(owned)) * LANES + place_.lane];
    };
    if (has_outputs_) {
#pragma unroll
      for (int owned = 0; owned < ALL_OWNED_QUADS; ++owned) {
        partial(place_.split, owned) = totals_[owned];
      }
    }
    if (!is_last_to_arrive(arrivals + tile, place_)) return false;
    if (has_outputs_) {
#pragma unroll
      for (int owned = 0; owned < ALL_OWNED_QUADS; ++owned) {
        totals_[owned] = partial(0, owned);
#pragma unroll
        for (int split = 1; split < SPLITS; ++split) totals_[owned] += partial(split, owned);
      }
    }
    return true;
  }

  MXFP4_INLINE void store(Input* y) const {
    if (!has_outputs_) return;
    Input* const outputs = y + u64(token_) * N;
#pragma unroll
    for (int owned = 0; owned < OWNED_QUADS; ++owned) {
      Quad total;
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const float gate = GATED ? biased(ALL_OWNED_QUADS - OWNED_QUADS + owned, index) : 0;
        total[index] = activate(gate, biased(owned, index));
      }
      const auto rounded = __builtin_convertvector(total, Vector<Input, 4>);
      const u32 row = first_row(owned);
      if constexpr (N % 4 == 0) {
        if (N % ROWS == 0 || row < N) store_output<u64>(outputs + row, rounded);
      } else {
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          if (row + index < N) store_output<u16>(outputs + row + index, rounded[index]);
        }
      }
    }
  }

 private:
  MXFP4_INLINE u32 quad_index(int owned) const {
    return owned / OWNED_QUADS * QUADS + owned % OWNED_QUADS * WAVES + place_.wave;
  }

  MXFP4_INLINE float biased(int owned, int index) const {
    const float total = totals_[owned][index];
    return HAS_BIAS ? total + float(bias_[4 * owned + index]) : total;
  }

  // The matrix instruction deals rows to the parts of the wave four at a time.
  MXFP4_INLINE u32 first_row(int owned) const {
    return place_.row_group * ROWS + (quad_index(owned) * STEP_BLOCKS + place_.lane / TILE) * 4;
  }

  const Place& place_;
  const u32 token_;
  const bool has_outputs_;
  Bias bias_[4 * ALL_OWNED_QUADS];
  Quad totals_[ALL_OWNED_QUADS];
};

}  // namespace mxfp4
