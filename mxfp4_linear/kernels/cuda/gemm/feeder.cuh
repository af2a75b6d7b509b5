// Which tiles and steps a team of gemm.cu's warps takes, and the requests that run ahead of it.
#pragma once
#include "input_ring.cuh"
#include "tile_order.cuh"
#include "weight_ring.cuh"

// The steps of K that a team of warps sums.
struct StepRange {
  int first, end;

  __device__ StepRange(const Call& call, int team)
      : first((blockIdx.x % SPLITS * K_WARPS + team) * call.split_steps),
        end(min(first + call.split_steps, call.steps())) {}
};

// A team's walk through its block's tiles, and through their steps.
struct Cursor : TileWalk {
  const StepRange range;
  int step;

  __device__ Cursor(const Call& call, StepRange range) : range(range), step(range.first) {
    skip(call, blockIdx.x / SPLITS);
  }

  // Returns whether that was the last step of a tile.
  __device__ bool advance(const Call& call) {
    if (++step != range.end) return false;
    next_tile(call);
    return true;
  }

  __device__ void next_tile(const Call& call) {
    if (DIVIDES_K) {
      stop();
    } else if (is_live()) {
      skip(call, gridDim.x);
      step = range.first;
    }
  }
};

// Keeps the warp's ring of weights and the team's ring of x full.
class Feeder {
 public:
  __device__ Feeder(const Call& call, const TensorMap& map, const InputRing& input_ring,
                    const Cursor& start, int warp_row)
      : call(call),
        map(map),
        input_ring(input_ring),
        warp_row(warp_row),
        weights(start),
        inputs(start),
        source(call, weights.first_row + warp_row) {}

  __device__ void prefetch_weights() const {
    source.prefetch(weights.step, min(call.prefetch_steps, weights.range.end - weights.step));
  }

  __device__ void feed_weights(WeightRing& ring) {
    ring.request(source, weights.step, weights.is_live());
    if (weights.advance(call) && !DIVIDES_K)
      source = WeightSource(call, weights.first_row + warp_row);
  }

  __device__ void feed_inputs() {
    if (warp_row != 0 || !inputs.is_live()) return;
    input_ring.await_drained();
    input_ring.request(map, inputs.first_token, call.tile_tokens, inputs.step);
    input_ring.advance();
    inputs.advance(call);
  }

 private:
  const Call& call;
  const TensorMap& map;
  InputRing input_ring;
  const int warp_row;
  Cursor weights, inputs;
  WeightSource source;
};
