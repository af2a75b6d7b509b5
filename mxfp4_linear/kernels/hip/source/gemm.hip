// y = activation(x @ dequantize(W).T + bias) for many tokens, on gfx950. x is rounded already.
//
// A workgroup computes TOKENS x (4 * ROWS) outputs over one split of K. Its four waves share the
// tokens through LDS, and each loads its own ROWS of the weight straight to registers. With
// experts, a group of tokens is a slot of sort.hip, and `tokens` counts pairs.

#include "gemm_output.h"
#include "split_k.h"

namespace mxfp4 {

constexpr u32 GRID_WIDTH = SPLITS * ROW_GROUPS;

// Workgroups go to the XCDs in turn, and each XCD gets one run of the tiles. A workgroup that only
// pads the grid gets a number past the last.
MXFP4_INLINE u32 own_tile(u32 tiles) {
  const u32 workgroup = __builtin_amdgcn_workgroup_id_x(), run = (tiles + XCDS - 1) / XCDS;
  return workgroup / XCDS < run ? workgroup % XCDS * run + workgroup / XCDS : tiles;
}

// Tiles are counted down bands of BAND groups of tokens, so that those in flight share both
// operands in their XCD's L2.
MXFP4_INLINE Place place_of_tile(u32 tile, u32 token_groups) {
  const u32 top = tile / (BAND * GRID_WIDTH) * BAND, index = tile % (BAND * GRID_WIDTH);
  const u32 height = smaller<u32>(token_groups - top, BAND);
  const u32 column = index / height;
  return place_of(to_scalar_unit(column / ROW_GROUPS), to_scalar_unit(column % ROW_GROUPS),
                  to_scalar_unit(top + index - column * height));
}

MXFP4_INLINE Slot slot_of(u32 token_group, u32 tokens, const Extras& extras) {
  if constexpr (ROUTED) return extras.slots[token_group];
  return {0, token_group * TOKENS, smaller<u32>(tokens - token_group * TOKENS, TOKENS)};
}

MXFP4_KERNEL(WAVES_A_SIMD)
mxfp4_tiled(const char* x, const char* codes, const char* scales, const char* row_ranges,
            const Bias* bias, char* y, u32 tokens, Quad* partials, u32* arrivals,
            const Extras extras) {
  const u32 token_groups = ROUTED ? extras.order[tokens] : (tokens + TOKENS - 1) / TOKENS;
  const u32 number = own_tile(token_groups * GRID_WIDTH);
  if (number >= token_groups * GRID_WIDTH) return;
  const Place place = place_of_tile(number, token_groups);
  const Slot slot = slot_of(place.token_group, tokens, extras);
  const TokenRows rows(slot, extras.order);
  const char* const records = rows.input_base(x);

  // A wave whose rows lie past N repeats the last ones, since it must still load its share of x.
  const u32 own_rows = place.row_group * WAVES + place.wave;
  const u32 read_rows = to_scalar_unit(smaller<u32>(own_rows, (N - 1) / ROWS));
  const WeightTensors up = WeightTensors{codes, scales, row_ranges, bias}.of_expert(slot.expert);
  const WeightTensors gate = extras.gate.of_expert(slot.expert);
  const WeightReader weights[] = {{up, read_rows, place.lane}, {gate, read_rows, place.lane}};

  float token_scales[TOKEN_TILES];
  u32 ranges[TILES];
#pragma unroll
  for (int tile = 0; tile < TOKEN_TILES && INPUT_BITS < 16; ++tile) {
    const u32 offset = InputRecords::token_scale(rows.input(tile * TILE + place.lane % TILE));
    token_scales[tile] = Window(records, Window::OUTSIDE).load<float>(offset);
  }
#pragma unroll
  for (int tile = 0; tile < TILES && DECODES_WEIGHTS; ++tile) {
    ranges[tile] = weights[tile / ROW_TILES].load_range(tile % ROW_TILES);
  }
  const InputRing ring(records, rows, place);
  MainLoop loop(ring, weights, place);
  loop.start();

  ScaleWindow windows[TILES];
  bool has_wide_row = false;
#pragma unroll
  for (int tile = 0; tile < TILES && DECODES_WEIGHTS; ++tile) {
    windows[tile] = ScaleWindow::of_row(ranges[tile]);
    has_wide_row |= lanes_where(!ScaleWindow::holds_row(ranges[tile])) != 0;
  }
  TokenTile sums[TOKEN_TILES] = {};
  loop.run(sums, windows, token_scales);

  const u32 tile_index = place.token_group * ROW_GROUPS + place.row_group;
  constexpr u64 TILE_PARTIALS = SPLITS * THREADS * sizeof(sums) / sizeof(Quad);
  TileOutput output(y, partials + tile_index * TILE_PARTIALS, rows, own_rows * ROWS, place);
  output.load_constants(up, gate, extras.output_scale + slot.expert);
  const auto deliver = [&](u32 tile, const TokenTile& total) MXFP4_LAMBDA {
    SPLITS > 1 ? output.store_partial(tile, total) : output.store(tile, total);
  };
  unrolled<TOKEN_TILES>([&](auto tile) MXFP4_LAMBDA {
    if (!output.has_outputs(tile.value) || has_wide_row) return;
    TokenTile total = sums[tile.value];
#pragma unroll
    for (int index = 0; index < TILES; ++index) {
      Accumulators& part = total.tiles[index];
      part = DECODES_WEIGHTS ? windows[index].shifted_back(part, place.lane)
                             : part * mantissa_of(token_scales[tile.value]);
    }
    deliver(tile.value, total);
  });
  if constexpr (DECODES_WEIGHTS) {
#pragma nounroll
    for (u32 tile = 0; __builtin_expect(has_wide_row, false) && output.has_outputs(tile); ++tile) {
      const u32 row = rows.input(tile * TILE + place.lane % TILE);
      deliver(tile, multiply_wide_rows(records, row, weights, place));
    }
  }
  if (SPLITS == 1 || !is_last_to_arrive(arrivals + tile_index, place)) return;
#pragma nounroll
  for (u32 tile = 0; output.has_outputs(tile); ++tile)
    output.store(tile, output.add_partials(tile));
}

}  // namespace mxfp4
