// stream.cu's epilogue. A warpgroup turns its sums into outputs, transposes them into a box of
// shared memory as [token][column], and sends whole lines on to y.
//
// With TMA_STORES the box holds a whole tile, and TMA stores it during the next one. Otherwise the
// threads store it, 32 tokens at a time, which holds up the tensor cores but takes less room.
#pragma once
#include "stream_producer.cuh"

// Where one of a quad's rows lies in a stage. A tile's two fragment rows are eight apart, or else
// the same row of the weight and the gate, so that the activation needs no other thread.
__device__ inline u32 stage_row(int warp, int row_in_quad) {
  const u32 tile = warp % ROW_WARPS * TILES + row_in_quad / 2, half = row_in_quad % 2;
  return (GATED ? half * OUTPUT_ROWS + tile * 8 : tile * 16 + half * 8) + quad_id();
}

class OutputBox {
 public:
  __device__ OutputBox(const SharedMemory& shared, int warp)
      : address(shared_address(shared.output_boxes[warp / 4])), warp(warp) {}

  // After this the box may be written again, or its block may end.
  __device__ static void await_reads() {
    if (TMA_STORES) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }

  // After this an ordinary store may overwrite the same outputs.
  __device__ static void await_stores() {
    if (TMA_STORES)
      asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
  }

  // The sums are those of the tile's tokens from `start` on.
  template <int COUNT>
  __device__ void store(const Call& call, const TensorMap& map, const TileHeader& header,
                        const float (&sums)[TILES][COUNT], int start = 0) const {
    const int tokens = min(uniform(header.segment.tokens.count) - start, 2 * COUNT);
    const int column = header.segment.first_row + warp % ROW_WARPS / 4 * GROUP_COLUMNS;
    RowTerms terms[QUAD_ROWS];
#pragma unroll
    for (int row = 0; row < QUAD_ROWS; ++row) terms[row] = header.terms[stage_row(warp, row)];
#pragma unroll
    for (int first = 0; first < 2 * COUNT; first += BOX_TOKENS) {
      if (first >= tokens) break;
      constexpr int BOX_OCTETS = BOX_TOKENS < 2 * COUNT ? BOX_TOKENS / 8 : COUNT / 4;
      u32 pairs[BOX_OCTETS][WARP_PIECES];
#pragma unroll
      for (int index = 0; index < BOX_OCTETS; ++index) {
        const int octet = first / 8 + index;
        if (octet >= COUNT / 4) break;
        float2 scales = {1, 1};
        if (SCALES_TOKENS) {
          const float* of_octet = header.token_scales + start + octet * 8;
          scales = *reinterpret_cast<const float2*>(of_octet + lane_in_quad() * 2);
        }
#pragma unroll
        for (int piece = 0; piece < WARP_PIECES; ++piece) {
          const int up = GATED ? 2 * piece : piece, gate = up + GATED;
          const auto output = [&](int odd, float scale) {
            return activate(call, terms[up].finish(sum_at(sums, up, octet, odd), scale),
                            terms[gate].finish(sum_at(sums, gate, octet, odd), scale));
          };
          pairs[index][piece] = round_pair<INPUT_TYPE>(output(0, scales.x), output(1, scales.y));
        }
      }
      await_reads();
      meet();
      write(pairs);
      if (TMA_STORES) publish_to_async_readers();
      meet();
      const TokenRange rows = {header.segment.tokens.first + start + first,
                               min(tokens - first, BOX_TOKENS)};
      TMA_STORES ? send_by_tma(map, rows, column) : send(call, rows, column);
    }
  }

 private:
  static constexpr int PIECES = GROUP_COLUMNS / 8, WARP_PIECES = PIECES / 4;  // of 16 bytes

  __device__ void meet() const { sync_threads(1 + warp / 4, 128); }

  // Lines are swizzled for TMA, or else padded, against bank conflicts.
  __device__ u32 at(u32 token, u32 piece) const {
    const u32 swizzle = TMA_STORES ? token % 8 * BOX_LINE_BYTES / 128 : 0;
    return address + token * BOX_LINE_BYTES + (piece ^ swizzle) * 16;
  }

  // One instruction takes four pieces of eight tokens each, where there are that many left.
  template <int COUNT>
  __device__ void write(const u32 (&pairs)[COUNT][WARP_PIECES]) const {
    constexpr int AT_ONCE = 4 / WARP_PIECES;
    const u32 own = at(lane_id() % 8 + lane_id() / 8 / WARP_PIECES * 8,
                       warp % 4 * WARP_PIECES + lane_id() / 8 % WARP_PIECES);
#pragma unroll
    for (int octet = 0; octet < COUNT; ++octet) {
      const u32 place = own + octet * 8 * BOX_LINE_BYTES;
      if (octet >= COUNT / AT_ONCE * AT_ONCE) {
        write_transposed(place, pairs[octet]);
      } else if (octet % AT_ONCE == 0) {
        const auto pair = [&](int index) {
          return pairs[octet + index / WARP_PIECES][index % WARP_PIECES];
        };
        const u32 four[] = {pair(0), pair(1), pair(2), pair(3)};
        write_transposed(place, four);
      }
    }
  }

  // Eight tokens at a time, since the next expert's rows may follow. TMA drops what is outside y.
  __device__ void send_by_tma(const TensorMap& map, TokenRange rows, int column) const {
    const int first = uniform(rows.first), first_byte = uniform(column * 2);
#pragma unroll 1
    for (int token = warp % 4 * 8; token < rows.count; token += 32) {
      asm volatile(
          ONE_LANE
          "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; }" ::"l"(
              &map),
          "r"(first_byte), "r"(first + token), "r"(address + token * BOX_LINE_BYTES)
          : "memory");
    }
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }

  __device__ void send(const Call& call, TokenRange rows, int first_column) const {
    const int piece = threadIdx.x % PIECES, column = first_column + piece * 8;
    if (column >= call.n) return;
    constexpr int PASSES = ceil_div(BOX_TOKENS * PIECES, 128);
    const auto token_of = [](int pass) -> int { return (pass * 128 + threadIdx.x % 128) / PIECES; };
    // All loads go first: the compiler would not move one past a store to y.
    uint4 lines[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      lines[pass] = shared_at<uint4>(at(min(token_of(pass), rows.count - 1), piece));
    }
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (token_of(pass) >= rows.count) break;
      const uint4 outputs = lines[pass];
      u16* destination = call.y + u64(rows.first + token_of(pass)) * call.n + column;
      if (ALIGNED_N) {
        *reinterpret_cast<uint4*>(destination) = outputs;
      } else {
#pragma unroll
        for (int index = 0; index < 8; ++index) {
          if (column + index < call.n)
            destination[index] = word_of(outputs, index / 2) >> index % 2 * 16;
        }
      }
    }
  }

  const u32 address;
  const int warp;
};
