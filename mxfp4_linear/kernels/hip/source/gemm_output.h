// From a wave's sums to memory: split-K, the bias, the activation, and the next projection's
// rounding.
#pragma once

#include "activation.h"
#include "gemm_loop.h"
#include "round.h"

namespace mxfp4 {

class TileOutput {
 public:
  // The wave has rows `first_row` to `first_row + ROWS`.
  MXFP4_INLINE TileOutput(char* y, Quad* partials, const TokenRows& rows, u32 first_row,
                          const Place& place)
      : y_(y), partials_(partials), rows_(rows), first_row_(first_row), place_(place) {}

  MXFP4_INLINE bool has_outputs(u32 token_tile) const {
    return token_tile * TILE < rows_.count() && first_row_ < N;
  }

  MXFP4_INLINE void load_constants(const WeightTensors& up, const WeightTensors& gate,
                                   const float* output_scale) {
    if constexpr (ROUNDS_OUTPUT && STATIC_SCALE) scale_ = TokenScale::fixed(*output_scale);
#pragma unroll
    for (int tile = 0; tile < TILES && HAS_BIAS; ++tile) {
#pragma unroll
      for (int index = 0; index < 4 * TILE_QUADS; ++index) {
        const u32 row = tile % ROW_TILES * TILE + index / 4 * 8 + half() * 4 + index % 4;
        bias_[tile][index] = bias_of_row(tile < ROW_TILES ? up : gate, first_row_ + row);
      }
    }
  }

  MXFP4_INLINE void store_partial(u32 token_tile, const TokenTile& sums) const {
    const auto quads = __builtin_bit_cast(Quads, sums);
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad)
      partial(place_.split, token_tile, quad) = quads.all[quad];
  }

  MXFP4_INLINE TokenTile add_partials(u32 token_tile) const {
    Quads totals = {};
#pragma unroll 4
    for (int split = 0; split < SPLITS; ++split) {
#pragma unroll
      for (int quad = 0; quad < QUADS; ++quad) totals.all[quad] += partial(split, token_tile, quad);
    }
    return __builtin_bit_cast(TokenTile, totals);
  }

  MXFP4_INLINE void store(u32 token_tile, const TokenTile& sums) const {
    const u32 token = token_tile * TILE + place_.lane % TILE, row = rows_.output(token);
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
      Pairs quads[TILE_QUADS];
#pragma unroll
      for (int quad = 0; quad < TILE_QUADS; ++quad) quads[quad] = finished(sums, tile, quad);
      const u32 column = first_row_ + tile * TILE;
      const bool is_inside = token < rows_.count() && column < N;
      if constexpr (ROUNDS_OUTPUT) {
        store_rounded(quads, row, column / BLOCK, is_inside && half() == 0);
      } else {
        store_plain(quads, row, column, is_inside);
      }
    }
  }

 private:
  using Pairs = Vector<u32, 2>;  // a quad in the output's type
  static constexpr int QUADS = TILES * TILE_QUADS;
  struct Quads {
    Quad all[QUADS];
  };

  MXFP4_INLINE u32 half() const { return place_.lane / TILE; }

  MXFP4_INLINE Quad& partial(u32 split, u32 token_tile, int quad) const {
    const u32 index = ((split * WAVES + place_.wave) * TOKEN_TILES + token_tile) * QUADS + quad;
    return partials_[index * LANES + place_.lane];
  }

  MXFP4_INLINE Pairs finished(const TokenTile& sums, int tile, int quad) const {
    const auto biased = [&](int tile, int index) {
      return HAS_BIAS ? sums.tiles[tile][index] + float(bias_[tile][index])
                      : sums.tiles[tile][index];
    };
    Quad total;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float gate = GATED ? biased(TILES - ROW_TILES + tile, 4 * quad + index) : 0;
      total[index] = activate(gate, biased(tile, 4 * quad + index));
    }
    return Pairs(__builtin_convertvector(total, Vector<Input, 4>));
  }

  // A token's two lanes hold alternate quads. This gives the lower lane the eight outputs that
  // start with its `first`, and the upper lane the eight that end with its `second`.
  static MXFP4_INLINE Words joined(Pairs first, Pairs second) {
    const auto x = __builtin_amdgcn_permlane32_swap(first.x, second.x, false, false);
    const auto y = __builtin_amdgcn_permlane32_swap(first.y, second.y, false, false);
    const Words words = {x[0], y[0], x[1], y[1]};
    asm volatile("" : : "v"(words));  // Clang 20 would move the swaps under a branch of some lanes.
    return words;
  }

  MXFP4_INLINE void store_plain(const Pairs (&quads)[TILE_QUADS], u32 row, u32 first_column,
                                bool is_inside) const {
    const Words eights[] = {joined(quads[0], quads[1]), joined(quads[2], quads[3])};
    if (!is_inside) return;
    Input* const outputs = reinterpret_cast<Input*>(y_) + u64(row) * N;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const u32 column = first_column + 16 * part + 8 * half();
      if constexpr (N % 8 == 0) {
        if (N % TILE == 0 || column < N) *reinterpret_cast<Words*>(outputs + column) = eights[part];
      } else {
#pragma unroll
        for (int index = 0; index < 8; ++index) {
          if (column + index < N) outputs[column + index] = Vector<Input, 8>(eights[part])[index];
        }
      }
    }
  }

  // A tile's 32 rows are one block of the next projection's input. sort.hip has started the record.
  MXFP4_INLINE void store_rounded(const Pairs (&quads)[TILE_QUADS], u32 row, u32 block,
                                  bool is_inside) const {
    using Records = GemmRecords<N / BLOCK>;
    InputBlock outputs;
#pragma unroll
    for (int quad = 0; quad < TILE_QUADS; ++quad)
      outputs.words[quad] = joined(quads[quad], quads[quad]);
    Extremes extremes;
    const Operand operand = round_block<true>(outputs, scale_, extremes);
    if (!is_inside) return;
    Window(y_, Window::OUTSIDE).store_block(Records::blocks(row) + block * OPERAND_BYTES, operand);
    if constexpr (OPERAND_BITS == 4) y_[Records::block_scale(row, block)] = operand.scale;
    if (OPERAND_BITS < 16 && extremes.saw_non_finite()) {
      *reinterpret_cast<float*>(y_ + Records::token_scale(row)) = __builtin_nanf("");
    }
  }

  char* const y_;
  Quad* const partials_;
  const TokenRows& rows_;
  const u32 first_row_;
  const Place& place_;
  Bias bias_[TILES][4 * TILE_QUADS];
  TokenScale scale_;
};

}  // namespace mxfp4
