// A workgroup's tokens, from memory straight to a ring in LDS, and from there to registers.
#pragma once

#include "records.h"

namespace mxfp4 {

constexpr int TOKEN_TILES = TOKENS / TILE;
constexpr int STAGE_STEPS = STAGE_BLOCKS / STEP_BLOCKS;

using InputRecords = GemmRecords<BLOCKS>;

// The rows of a workgroup's tokens. With experts, the first GEMM gathers its rows and writes them
// in the sorted order, and the second reads that order and writes each pair's own row.
class TokenRows {
 public:
  MXFP4_INLINE TokenRows(const Slot& slot, const u32* order) : slot_(slot), order_(order) {}

  MXFP4_INLINE u32 count() const { return slot_.count; }

  // Offsets have 31 bits, so a dense layer's start at its own tokens.
  MXFP4_INLINE const char* input_base(const char* records) const {
    return records + !ROUTED * u64(slot_.first / InputRecords::GROUP) * InputRecords::GROUP_BYTES;
  }

  // Past the last token, the last one is read again.
  MXFP4_INLINE u32 input(u32 token) const {
    const u32 place = ROUTED * slot_.first + smaller(token, slot_.count - 1);
    return GATHERS ? order_[place] / PAIRS_A_ROW : place;
  }

  MXFP4_INLINE u32 output(u32 token) const {
    const u32 place = slot_.first + smaller(token, slot_.count - 1);
    return ROUTED && !GATHERS ? order_[place] : place;
  }

 private:
  Slot slot_;
  const u32* order_;
};

// One matrix instruction's worth of a tile of tokens. A stage has PARTS for each tile.
using Fragment = Block<OPERAND_BITS == 8 ? 8 : 4>;
constexpr int STEP_PARTS = DECODES_WEIGHTS ? 4 : 1;
constexpr int PARTS = STAGE_STEPS * STEP_PARTS;

// A stage holds STAGE_BLOCKS of every token, as planes of one 128-byte line for each token:
//
//   [wave][plane][tile][token % 8][chunk ^ (token / 2 % 8)][16 bytes]
//
// FP4's scale words follow, as [tile][lane]. Each wave loads whole lines of 8 tokens of a tile,
// and the XOR spreads each read over all 64 banks.
class InputRing {
  static constexpr int LINE = 128, CHUNK = 16, LINE_CHUNKS = LINE / CHUNK;
  static constexpr int PLANES = STAGE_BLOCKS * OPERAND_BYTES / LINE;
  static constexpr int LOAD_BYTES = LANES * CHUNK, LOAD_TOKENS = LOAD_BYTES / LINE;
  static constexpr int LINE_LOADS = PLANES * TOKEN_TILES;
  static constexpr int SCALE_LOADS = OPERAND_BITS == 4 ? (TOKEN_TILES + WAVES - 1) / WAVES : 0;
  static constexpr int WAVE_BYTES = LINE_LOADS * LOAD_BYTES;
  // Four loads in a row share the register that addresses LDS, and differ in a constant offset.
  // That also moves their source, so the window starts early and each load takes its own offset
  // back.
  static constexpr int MAX_OFFSET = 3 * LOAD_BYTES;
  static constexpr int SCALES = WAVES * WAVE_BYTES, TILE_SCALE_BYTES = LANES * sizeof(u32);
  static constexpr int STAGE_BYTES = SCALES + SCALE_LOADS * WAVES * TILE_SCALE_BYTES;
  static_assert(TILE == WAVES * LOAD_TOKENS, "the workgroup loads a tile's lines at once");

 public:
  static constexpr int LOADS = LINE_LOADS + SCALE_LOADS;  // of a wave, for one stage

  MXFP4_INLINE InputRing(const char* base, const TokenRows& rows, const Place& place)
      : records_(base - MAX_OFFSET, Window::OUTSIDE), wave_(place.wave), lane_(place.lane) {
    const u32 token = (wave_ * LANES + lane_) / LINE_CHUNKS;
    chunk_ = swizzled(lane_ % LINE_CHUNKS, token);
#pragma unroll
    for (int tile = 0; tile < TOKEN_TILES; ++tile) {
      rows_[tile] = InputRecords::blocks(rows.input(tile * TILE + token));
    }
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      // A lane reads four chunks of a line. With 16 bits they are its own block, as in matrix.h.
      const u32 own = lane_ % TILE, half = lane_ / TILE;
      const u32 chunk = DECODES_WEIGHTS ? 4 * half + index : 2 * index + half;
      reads_[index] = in_vector_register(own / LOAD_TOKENS * WAVE_BYTES + own % LOAD_TOKENS * LINE +
                                         swizzled(chunk, own));
    }
#pragma unroll
    for (int load = 0; load < SCALE_LOADS; ++load) {
      const u32 row = rows.input((load * WAVES + wave_) * TILE + lane_ % TILE);
      scales_[load] = InputRecords::block_scale(row, lane_ / TILE) + MAX_OFFSET;
    }
  }

  // Past K the weights are zero, but zero times whatever LDS or the next token holds could be NaN.
  // So with MAY_PASS_K those lanes read the end of their own token again.
  template <int SLOT, int LOAD, bool MAY_PASS_K>
  MXFP4_INLINE void load(u32 first_block) const {
    if constexpr (LOAD < LINE_LOADS) {
      constexpr int PLANE = LOAD / TOKEN_TILES, OWN_TILE = LOAD % TOKEN_TILES;
      constexpr int OFFSET = LOAD * LOAD_BYTES % (MAX_OFFSET + LOAD_BYTES);
      Lds* const target = stage<SLOT>() + wave_ * WAVE_BYTES + LOAD * LOAD_BYTES - OFFSET;
      const u32 start = first_block * OPERAND_BYTES, chunk = PLANE * LINE + chunk_;
      const u32 in_row =
          MAY_PASS_K ? smaller(start + chunk, InputRecords::USED_BYTES - CHUNK) : chunk;
      records_.load_to_lds<CHUNK, OFFSET>(target, rows_[OWN_TILE] + in_row + (MAX_OFFSET - OFFSET),
                                          MAY_PASS_K ? 0 : start);
    } else {
      constexpr int INDEX = LOAD - LINE_LOADS;
      Lds* const target = stage<SLOT>() + SCALES + (INDEX * WAVES + wave_) * TILE_SCALE_BYTES;
      const u32 block = MAY_PASS_K ? smaller<u32>(first_block, PADDED_BLOCKS - 8) : first_block;
      records_.load_to_lds<sizeof(u32)>(target, scales_[INDEX], block * TILE);
    }
  }

  // Under FP4, a tile's first part comes with the scales of all four.
  template <int SLOT>
  MXFP4_INLINE Fragment read(int part, int tile) const {
    constexpr int PIECES = sizeof(Fragment::words) / CHUNK;
    Fragment fragment;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const int plane = (part * PIECES + piece) / 4, index = (part * PIECES + piece) % 4;
      fragment.words[piece] =
          at<Words, SLOT>(reads_[index] + (plane * TOKEN_TILES + tile) * LOAD_BYTES);
    }
    if (OPERAND_BITS == 4 && part == 0) {
      fragment.scale = at<u32, SLOT>(lane_ * sizeof(u32) + SCALES + tile * TILE_SCALE_BYTES);
    }
    return fragment;
  }

 private:
  // An array for each slot tells the compiler that a read need not wait for the other slots' loads.
  template <int SLOT>
  static MXFP4_INLINE Lds* stage() {
    __attribute__((shared, aligned(256))) char bytes[STAGE_BYTES];
    return (Lds*)bytes;
  }

  template <typename Value, int SLOT>
  static MXFP4_INLINE Value at(u32 offset) {
    return *(__attribute__((address_space(3))) const Value*)(stage<SLOT>() + offset);
  }

  static MXFP4_INLINE u32 swizzled(u32 chunk, u32 token) {
    return (chunk ^ token / 2 % LINE_CHUNKS) * CHUNK;
  }

  Window records_;
  u32 wave_, lane_, chunk_, reads_[4], rows_[TOKEN_TILES], scales_[SCALE_LOADS + !SCALE_LOADS];
};

}  // namespace mxfp4
