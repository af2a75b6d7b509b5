// The sums of a strip of weight rows. A lane holds one row, so no sum crosses lanes.
//
// Each row is decoded relative to its own largest scale, which keeps its weights normal floats.
// weights/layout.py draws the layout.
#pragma once

#include "vectors.h"

constexpr int BLOCK = 32;
constexpr int CHUNK_BLOCKS =
    8;  // a scale tile's. Summing chunk by chunk also limits rounding error
constexpr int STRIP_ROWS = 2 * LANES;
// As many tokens as have their accumulators in registers: beside the decoding, and without it.
constexpr int MAX_DIRECT_TOKENS = LANES == 16 ? 8 : 4;
constexpr int GROUP_TOKENS = LANES == 16 ? 12 : 6;
constexpr int MAX_TILE_TOKENS = 96;
constexpr float CODE_VALUES[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};

// The formats of the operands. A step is one instruction's part of K, and one word of staged input.
struct Float32 {
  static constexpr int WORD_STEPS = 8, BLOCK_STEPS = 32;
  static constexpr bool SCALE_IS_FACTOR = true;

#if defined(__AVX2__) && !defined(__AVX512F__)
  static INLINE Words scale(Ints drop) { return Words(127 - 25 - drop) << 23; }

  // One lookup gives four steps as bytes of twice the value. Each then moves to the top of its
  // lane.
  static INLINE Words decode(Words codes, int step, Words scale) {
    const __m256i table = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
    const __m256i bytes = _mm256_shuffle_epi8(table, __m256i(codes >> step % 2 * 4 & 0x0F0F0F0F));
    const Words to_top = (Words{0, 4, 8, 12, 0, 4, 8, 12} + step / 2) << 24 | 0x808080;
    const Ints values = Ints(_mm256_shuffle_epi8(bytes, __m256i(to_top)));
    return Words(__builtin_convertvector(values, Floats) * Floats(scale));
  }
#else
  static INLINE Words scale(Ints drop) { return Words(127 - drop) << 23; }

  static INLINE Words decode(Words codes, int step, Words scale) {
    const Words code = codes >> 4 * step;
#if defined(__AVX512F__)
    const Floats values = _mm512_permutexvar_ps(__m512i(code), read<Floats>(CODE_VALUES));
#else
    const Ints size = Ints(code & 7);
    const Ints bits = ((size << 22) & (size > 1)) + (0x3F000000 & (size > 0));
    const Floats values = Floats(Words(bits) | (code << 28 & SIGN));
#endif
    return Words(values * Floats(scale));
  }
#endif

  static INLINE Floats accumulate(Floats sums, Words weights, const uint32_t* x) {
    return multiply_add(Floats(weights), splat(read<float>(x)), sums);
  }

  static INLINE void pack(uint32_t* block, const Floats* values) {
    memcpy(block, values, 4 * BLOCK);
  }
  static INLINE float element(const uint32_t* block, int index) {
    return read<float>(block + index);
  }
};

#if defined(__AVX512BF16__)
// A step pairs elements i and i + 4 of eight, as the two halves of a word of codes do.
struct BFloat16Pairs {
  static constexpr int WORD_STEPS = 4, BLOCK_STEPS = 16;
  static constexpr bool SCALE_IS_FACTOR = false;

  static INLINE Words scale(Ints drop) { return Words(drop << 7 | drop << 23); }

  static INLINE Words decode(Words codes, int step, Words scale) {
    // Zero is -0, the smallest int16, which a saturating subtraction from the exponent leaves
    // alone.
    const __m512i table = _mm512_broadcast_i64x4(
        _mm256_setr_epi64x(0x3FC03F803F008000, 0x40C0408040404000, int64_t(0xBFC0BF80BF008000),
                           int64_t(0xC0C0C080C040C000)));
    const __m512i values = _mm512_permutexvar_epi16(__m512i(codes >> 4 * step), table);
    return Words(_mm512_subs_epi16(values, __m512i(scale)));
  }

  static INLINE Floats accumulate(Floats sums, Words weights, const uint32_t* x) {
    return _mm512_dpbf16_ps(sums, __m512bh(weights), __m512bh(*x + Words{}));
  }

  static INLINE void pack(uint32_t* block, const Floats* values) {
#define FIRSTS(lane) lane / 4 * 8 + lane % 4
#define SECONDS(lane) FIRSTS(lane) + 4
    const Words pairs = Words(SHUFFLE(values[0], values[1], FIRSTS)) >> 16 |
                        (Words(SHUFFLE(values[0], values[1], SECONDS)) & 0xFFFF0000);
    memcpy(block, &pairs, sizeof pairs);
  }

  static INLINE float element(const uint32_t* block, int index) {
    const uint32_t bits = block[index / 8 * 4 + index % 4] >> index % 8 / 4 * 16 << 16;
    return read<float>(&bits);
  }
};
#endif

// Staged input is [chunk][token][step], so that the tokens of one chunk lie together.
template <class Format>
struct Staged {
  static constexpr int CHUNK_STEPS = CHUNK_BLOCKS * Format::BLOCK_STEPS;
  uint32_t* words;
  int64_t tokens;

  INLINE uint32_t* at(int64_t token, int64_t block) const {
    return words + (block / CHUNK_BLOCKS * tokens + token) * CHUNK_STEPS +
           block % CHUNK_BLOCKS * Format::BLOCK_STEPS;
  }
};

// LANES rows of a weight.
struct Rows {
  const uint8_t *codes, *scales;
  int scale_byte;  // within a word of scales
  Ints tops;       // each row's largest scale
  Ints is_wide;    // its scales lie more than 2^24 apart

  INLINE Words scale_bytes(uint64_t block) const {
    const Words words = read<Words>(scales + block / 8 * 256 + block % 4 * 64);
    return words >> 8 * (block % 8 / 4 * 2 + scale_byte) & 0xFF;
  }

  // Blocks of zeros may have any scale, and wide rows are summed again.
  INLINE Ints drop(int64_t block) const {
    return at_most(at_least(tops - Ints(scale_bytes(block)), splat(0)), splat(24));
  }

  // A row's four words of codes lie together. Give each word a vector.
  INLINE void load_codes(int64_t block, Words (&words)[4]) const {
#define EVENS(lane) 2 * lane
#define ODDS(lane) 2 * lane + 1
    const uint8_t* tile = codes + block * 256;
    Words evens[2], odds[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const Words a = read<Words>(tile + 8 * LANES * half);
      const Words b = read<Words>(tile + 8 * LANES * half + 4 * LANES);
      evens[half] = SHUFFLE(a, b, EVENS), odds[half] = SHUFFLE(a, b, ODDS);
    }
    words[0] = SHUFFLE(evens[0], evens[1], EVENS), words[2] = SHUFFLE(evens[0], evens[1], ODDS);
    words[1] = SHUFFLE(odds[0], odds[1], EVENS), words[3] = SHUFFLE(odds[0], odds[1], ODDS);
  }
};

struct Strip {
  Rows halves[2];
  int64_t blocks;
  const uint8_t* following_codes;  // this strip's share of the rows that are read next
};

// Decode one block, and call `use(step, weights of both halves)` for each of its steps.
template <class Format, bool SCALED = true, class Use>
INLINE void decode_block(const Strip& strip, int64_t block, Use use) {
  Words codes[2][4], scales[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    strip.halves[half].load_codes(block, codes[half]);
    scales[half] = SCALED ? Format::scale(strip.halves[half].drop(block)) : Words(splat(1.f));
  }
  UNROLL for (int line = 0; line < STRIP_ROWS / 4; ++line) {
    __builtin_prefetch(strip.following_codes + (block * (STRIP_ROWS / 4) + line) * 64, 0, 2);
  }
  for (int word = 0; word < 4; ++word) {
    UNROLL for (int step = 0; step < Format::WORD_STEPS; ++step) {
      const Words weights[2] = {Format::decode(codes[0][word], step, scales[0]),
                                Format::decode(codes[1][word], step, scales[1])};
      use(word * Format::WORD_STEPS, step, weights);
    }
  }
}

template <class Format, int TOKENS>
INLINE void accumulate(Floats (&sums)[TOKENS][2], const Words (&weights)[2], const uint32_t* x) {
  UNROLL for (int token = 0; token < TOKENS; ++token) {
    const uint32_t* input = x + token * Staged<Format>::CHUNK_STEPS;
    sums[token][0] = Format::accumulate(sums[token][0], weights[0], input);
    sums[token][1] = Format::accumulate(sums[token][1], weights[1], input);
  }
}

template <int TOKENS>
INLINE void add_to(Floats (*totals)[2], const Floats (&sums)[TOKENS][2]) {
  UNROLL for (int token = 0; token < TOKENS; ++token) {
    totals[token][0] += sums[token][0], totals[token][1] += sums[token][1];
  }
}

// A few tokens: weights are decoded in registers and multiplied there.
template <class Format, int TOKENS>
void sum_directly(const Strip& strip, Staged<Format> x, int64_t first, Floats (*totals)[2]) {
  // Independent accumulators, to cover the instruction's latency.
  constexpr int CHAINS = MAX_DIRECT_TOKENS / TOKENS < 4 ? MAX_DIRECT_TOKENS / TOKENS : 4;
  for (int64_t start = 0; start < strip.blocks; start += CHUNK_BLOCKS) {
    Floats sums[CHAINS][TOKENS][2] = {};
    const uint32_t* inputs = x.at(first, start);
    for (int64_t block = start; block < at_most(start + CHUNK_BLOCKS, strip.blocks); ++block) {
      decode_block<Format>(
          strip, block,
          [&](int base, int step, const Words(&weights)[2]) __attribute__((always_inline)) {
            accumulate<Format>(sums[step % CHAINS], weights, inputs + base + step);
          });
      inputs += Format::BLOCK_STEPS;
    }
    UNROLL for (int chain = 0; chain < CHAINS; ++chain) add_to(totals, sums[chain]);
  }
}

// With one token, it is cheaper to scale a block's sum than each of its weights.
template <class Format>
void sum_one_token(const Strip& strip, Staged<Format> x, int64_t token, Floats (*totals)[2]) {
  for (int64_t start = 0; start < strip.blocks; start += CHUNK_BLOCKS) {
    Floats scaled[1][2] = {};
    const uint32_t* inputs = x.at(token, start);
    for (int64_t block = start; block < at_most(start + CHUNK_BLOCKS, strip.blocks); ++block) {
      Floats sums[2][1][2] = {};
      decode_block<Format, false>(
          strip, block,
          [&](int base, int step, const Words(&weights)[2]) __attribute__((always_inline)) {
            accumulate<Format>(sums[step % 2], weights, inputs + base + step);
          });
      UNROLL for (int half = 0; half < 2; ++half) {
        const Floats scale = Floats(Format::scale(strip.halves[half].drop(block)));
        scaled[0][half] = multiply_add(sums[0][0][half] + sums[1][0][half], scale, scaled[0][half]);
      }
      inputs += Format::BLOCK_STEPS;
    }
    add_to(totals, scaled);
  }
}

template <class Format, int TOKENS>
void sum_group(const Words (*decoded)[2], int steps, const uint32_t* x, Floats (*totals)[2]) {
  Floats sums[TOKENS][2] = {};
  _Pragma("GCC unroll 2") for (int step = 0; step < steps; ++step) {
    __builtin_prefetch(x + TOKENS * Staged<Format>::CHUNK_STEPS + step * TOKENS);
    accumulate<Format>(sums, decoded[step], x + step);
  }
  add_to(totals, sums);
}

// `totals` is [tokens][2], and both it and `x` have room for GROUP_TOKENS more.
template <class Format>
void sum_strip(const Strip& strip, Staged<Format> x, int64_t first, int tokens,
               Floats (*totals)[2]) {
  memset(totals, 0, (tokens + GROUP_TOKENS) * sizeof *totals);
  if (tokens == 1 && Format::SCALE_IS_FACTOR) return sum_one_token(strip, x, first, totals);
  if (tokens == 1) return sum_directly<Format, 1>(strip, x, first, totals);
  if (tokens == 2) return sum_directly<Format, 2>(strip, x, first, totals);
  if (tokens <= 4) return sum_directly<Format, 4>(strip, x, first, totals);
  if (tokens <= MAX_DIRECT_TOKENS) {
    return sum_directly<Format, MAX_DIRECT_TOKENS>(strip, x, first, totals);
  }
  // Many tokens: a chunk is decoded once, into a tile that stays in the first-level cache.
  Words decoded[Staged<Format>::CHUNK_STEPS][2];
  for (int64_t start = 0; start < strip.blocks; start += CHUNK_BLOCKS) {
    int steps = 0;
    for (int64_t block = start; block < at_most(start + CHUNK_BLOCKS, strip.blocks); ++block) {
      decode_block<Format>(strip, block, [&](int base, int step, const Words(&weights)[2]) {
        decoded[steps + base + step][0] = weights[0], decoded[steps + base + step][1] = weights[1];
      });
      steps += Format::BLOCK_STEPS;
    }
    constexpr int THIRD = GROUP_TOKENS / 3;
    for (int token = 0; token < tokens; token += GROUP_TOKENS) {
      const auto sum = tokens - token <= THIRD       ? sum_group<Format, THIRD>
                       : tokens - token <= 2 * THIRD ? sum_group<Format, 2 * THIRD>
                                                     : sum_group<Format, GROUP_TOKENS>;
      sum(decoded, steps, x.at(first + token, start), totals + token);
    }
  }
}

// One output in float64, which holds any scales and any inputs.
template <class Format>
double sum_exactly(const Rows& rows, int lane, int64_t blocks, Staged<Format> x, int64_t token) {
  double total = 0;
  for (int64_t block = 0; block < blocks; ++block) {
    const uint8_t* codes = rows.codes + block * 256 + lane * 16;
    double sum = 0;
    for (int index = 0; index < BLOCK; ++index) {
      const double weight = CODE_VALUES[codes[index / 2] >> index % 2 * 4 & 15];
      sum += weight * Format::element(x.at(token, block), index);
    }
    total += __builtin_ldexp(sum, int(rows.scale_bytes(block)[lane]) - 127);
  }
  return total;
}
