// decode.cu's tokens, and its copy of x in shared memory.
//
// Setting: WHOLE_TOKENS. The block then holds all of K, as w4a8, a norm and experts need.
#pragma once
#include "output.cuh"
#include "tokens.cuh"

// What a block with whole tokens keeps of them, in shared memory.
struct alignas(128) TokenTable {
  BlockTeam<TOKENS>::Meeting meeting;
  float scales[32];
  int pairs[32];
};

struct BlockTokens {
  TokenTable& table;
  int count, expert, first_pair;

  // An index past the last gives a token that must not be used.
  __device__ Token at(int index) const {
    return {!GROUPED      ? index
            : TOKENS == 1 ? first_pair
                          : table.pairs[min(index, count - 1)],
            expert};
  }
  __device__ float scale(const Call&, int index) const {
    return SCALES_TOKENS ? table.scales[index] : 1;
  }
};

// A single token is worth a pass too, which saves pairing its elements again in every step.
constexpr bool TRANSFORMS_INPUT =
    ROUNDING != Rounding::none || ROTATE || NORM || WEIGHS_INPUT || TOKENS == 1;

// Some steps of x, as [step][token][block][part of 16 bytes]. A norm's weight and a residual
// follow as further steps.
class SharedInput {
 public:
  __device__ SharedInput(const BlockTokens& tokens, u32 address)
      : tokens(tokens), address(address) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      // Columns past the last token read it again, and their sums are dropped.
      const int token = min(octet * 8 + quad_id(), tokens.count - 1);
      own_blocks[octet] = kept_in_register(at(0, token, lane_in_quad(), 0));
    }
  }

  __device__ void request(const Call& call, int first_step, int steps) const {
    const int piece = threadIdx.x % 16;
    for (u32 line = threadIdx.x / 16; line < steps * TOKENS; line += THREADS / 16) {
      const int step = line / TOKENS, token = line % TOKENS;
      const int column = (first_step + step) * STEP + piece * 8;
      if (token < tokens.count) {
#pragma unroll
        for (int source = 0; source < SOURCES; ++source) {
          if (Source(source) == Source::norm_weight && token > 0) continue;
          const u16* row = row_of(call, Source(source), tokens.at(token));
          copy_16_bytes_or_zeros_async(at(source * steps + step, token, piece / 4, piece % 4),
                                       row + min(column, call.k - 8), column < call.k);
        }
      }
    }
    commit_copies();
  }

  // The warps that will read a step copy it, in the group of their next weights.
  __device__ void request_step(const Call& call, int step, int place) const {
    constexpr int TEAM = 32 * ROW_WARPS, PASS_TOKENS = TEAM / 16;
    const int piece = threadIdx.x % 16, own = threadIdx.x % TEAM / 16;
    const int column = step * STEP + piece * 8;
    const u16* source = call.x + u64(own) * call.k + min(column, call.k - 8);
    const u32 target = at(place, own, piece / 4, piece % 4);
#pragma unroll
    for (int first = 0; first < TOKENS; first += PASS_TOKENS) {
      if (first + own >= tokens.count) continue;
      copy_16_bytes_or_zeros_async(target + first * STEP * 2, source + u64(first) * call.k,
                                   column < call.k);
    }
  }

  // Rotates and rounds in place, and leaves the pairs in the order that `operands` returns.
  __device__ void transform(const Call& call, int steps) const {
    if constexpr (WHOLE_TOKENS) {
      const BlockTeam<TOKENS> team(tokens.table.meeting, THREADS);
      const int token = team.number();
      const float scale = prepare_token<OPERAND_TYPE>(
          call, tokens.at(token), team, token < tokens.count ? steps * 4 : 0, blockIdx.x == 0,
          [&](Source source, int index) {
            return load(int(source) * steps + index / 4, source == Source::norm_weight ? 0 : token);
          },
          [&](const ActivationBlock& block, int index, TokenScale) {
            store(block, index / 4, token);
          });
      if (team.first() == 0) tokens.table.scales[token] = scale;
    } else {
      for (u32 line = threadIdx.x / 4; line < steps * TOKENS; line += THREADS / 4) {
        const int step = line / TOKENS, token = line % TOKENS;
        if (token >= tokens.count) continue;
        ActivationBlock block = load(step, token);
        block.apply_scheme();
        store(block, step, token);
      }
    }
  }

  // Eight elements of the lane's own block, paired as `decode_strided_pair` pairs the weights.
  __device__ uint4 operands(int step, int octet, int part) const {
    const uint4 bits = shared_at<uint4>((own_blocks[octet] ^ part * 16) + step * TOKENS * STEP * 2);
    if (TRANSFORMS_INPUT) return bits;
    return {pick_bytes(bits.x, bits.z, 0x5410), pick_bytes(bits.x, bits.z, 0x7632),
            pick_bytes(bits.y, bits.w, 0x5410), pick_bytes(bits.y, bits.w, 0x7632)};
  }

 private:
  __device__ PackedBlock load(int step, int token) const {
    const auto part = [&](int index) {
      return shared_at<uint4>(at(step, token, lane_in_quad(), index));
    };
    return {part(0), part(1), part(2), part(3)};
  }

  __device__ void store(const ActivationBlock& block, int step, int token) const {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const auto pair = [&](int index) { return block.strided_pair<OPERAND_TYPE>(part, index); };
      shared_at<uint4>(at(step, token, lane_in_quad(), part)) = {pair(0), pair(1), pair(2),
                                                                 pair(3)};
    }
  }

  // The XOR spreads two tokens' four blocks over all banks.
  __device__ u32 at(int step, int token, int block, int part) const {
    return address + (step * TOKENS + token) * STEP * 2 + block * 64 +
           (part ^ block >> 1 ^ (token & 1) * 2) * 16;
  }

  const BlockTokens& tokens;
  const u32 address;  // a multiple of 64
  u32 own_blocks[OCTETS];
};
