// stream.cu's tile scheduler. It is the only part that tells a dense call from a grouped one.
//
// Blocks take whole tiles in turn. With stream-K, they share the chunks of the last one or two
// waves evenly instead, so that no SM idles through a last, partial wave. A tile that is cut is
// finished by the block with its last chunk, which adds the others' sums in a fixed order.
//
// A block takes its share backwards. So it first does the part that another block waits for, and
// it waits only for blocks that were started before it.
//
// Where teams or a cluster divide K, a block has just one tile, and team_sums.cuh adds them up.
#pragma once
#include "barriers.cuh"
#include "tile_order.cuh"

constexpr int CHUNK = 2 * STEP * K_WARPS;  // of K: a whole tile of scales for each team

// Some chunks of one tile.
struct Segment {
  TokenTile tokens;
  int first_row;
  int first_chunk, chunks;
  bool is_last;     // of its tile
  bool ends_block;  // so that the next kernel may start
  int first_peer;   // the blocks from here up to this one have the tile's earlier chunks
};

class TileScheduler {
 public:
  __device__ explicit TileScheduler(const Call& call)
      : call(call),
        token_tiles(GROUPED ? call.token_tiles[0].count : ceil_div(call.tokens, TOKENS)) {
    if (DIVIDES_K) return;
    const u32 tiles = token_tiles * row_tiles(), last_wave = tiles % gridDim.x;
    const u32 shared_tiles =
        call.is_stream_k() && last_wave ? min(tiles, last_wave + gridDim.x) : 0;
    whole_tiles = tiles - shared_tiles;
    shared_chunks = shared_tiles * tile_chunks();
    share_end = start_of_share(blockIdx.x + 1);
  }

  // Returns false when the block has no more work.
  __device__ bool next(Segment& segment) {
    u32 tile = next_whole_tile;
    if constexpr (DIVIDES_K) {
      if (tile != blockIdx.x) return false;
      const int first = tile % SPLITS * tile_chunks() / SPLITS;
      const int end = (tile % SPLITS + 1) * tile_chunks() / SPLITS;
      segment = {{}, 0, first, end - first, true, true, int(blockIdx.x)};
      next_whole_tile += 1, tile /= SPLITS;
    } else if (tile < whole_tiles) {
      next_whole_tile += gridDim.x;
      const bool ends_block = next_whole_tile >= whole_tiles && shared_chunks == 0;
      segment = {{}, 0, 0, int(tile_chunks()), true, ends_block, int(blockIdx.x)};
    } else {
      const u32 share_start = start_of_share(blockIdx.x);
      if (share_end <= share_start) return false;
      const u32 shared_tile = (share_end - 1) / tile_chunks();
      const u32 tile_start = shared_tile * tile_chunks(), start = max(share_start, tile_start);
      segment.first_chunk = start - tile_start;
      segment.chunks = share_end - start;
      segment.is_last = share_end == tile_start + tile_chunks();
      segment.first_peer = ((tile_start + 1) * workers() - 1) / shared_chunks;
      segment.ends_block = start == share_start;
      share_end = start;
      tile = whole_tiles + shared_tile;
    }
    locate(tile, segment);
    return true;
  }

 private:
  __device__ u32 row_tiles() const { return ceil_div(call.n, OUTPUT_ROWS); }
  __device__ u32 tile_chunks() const { return ceil_div(call.k, CHUNK); }
  __device__ u32 workers() const { return max(min(gridDim.x, shared_chunks), 1); }
  __device__ u32 start_of_share(u32 block) const {
    return min(block, workers()) * shared_chunks / workers();
  }

  // An expert's tiles follow one another, so that they share its data in L2.
  __device__ void locate(u32 tile, Segment& segment) const {
    if constexpr (GROUPED) {
      segment.tokens = call.token_tiles[1 + tile / row_tiles()];
      segment.first_row = tile % row_tiles() * OUTPUT_ROWS;
    } else {
      TileWalk walk;
      walk.skip(call, tile);
      segment.tokens = {0, walk.first_token, walk.tokens(call)};
      segment.first_row = walk.first_row;
    }
  }

  const Call& call;
  const u32 token_tiles;
  u32 whole_tiles, shared_chunks, share_end, next_whole_tile = blockIdx.x;
};

// A warp's sums go to the same warp of the finishing block as they lie in its registers.
// prepare_input.cu has cleared the flags.
template <int WARP_COUNT, int HEIGHT>
class SplitSums {
 public:
  // Returns whether the warp now has the tile's whole sums, rather than having left its share.
  template <int COUNT>
  __device__ static bool complete(const Call& call, const Segment& segment, int warp,
                                  float (&own)[TILES][COUNT]) {
    if (!uniform(segment.is_last)) return SplitSums(call, blockIdx.x, warp).leave(own), false;
#pragma unroll 1
    for (int peer = uniform(segment.first_peer); peer < blockIdx.x; ++peer) {
      SplitSums(call, peer, warp).add_to(own);
    }
    return true;
  }

 private:
  __device__ SplitSums(const Call& call, int block, int warp)
      : flag(call.flags + block * WARP_COUNT + warp),
        sums(call.partials + (block * WARP_COUNT + warp) * (TILES * HEIGHT * 4) + lane_id()) {}

  template <int COUNT>
  __device__ void leave(const float (&own)[TILES][COUNT]) const {
#pragma unroll
    for (int index = 0; index < TILES * COUNT / 4; ++index) {
      const float* four = &own[index * 4 / COUNT][index * 4 % COUNT];
      __stcg(sums + index * 32, four_from(four));
    }
    __syncwarp();
    asm volatile(ONE_LANE "st.release.gpu.u32 [%0], 1; }" ::"l"(flag) : "memory");
  }

  template <int COUNT>
  __device__ void add_to(float (&own)[TILES][COUNT]) const {
    for (u32 is_there = 0; !__all_sync(ALL_LANES, is_there);) {
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(is_there) : "l"(flag) : "memory");
    }
#pragma unroll
    for (int index = 0; index < TILES * COUNT / 4; ++index) {
      add_four(&own[index * 4 / COUNT][index * 4 % COUNT], __ldcg(sums + index * 32));
    }
  }

  u32* const flag;
  float4* const sums;
};
