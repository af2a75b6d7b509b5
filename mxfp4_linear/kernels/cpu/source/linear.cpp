// A dense layer or a block of experts. Threads share out whole outputs, and each output is summed
// in one fixed order, so the result does not depend on their number.
#include <math.h>
#include <stdlib.h>

#include "staging.h"

enum Function : int64_t { NONE = -1, SILU, GELU, GELU_TANH, RELU2, SILU_STEP, SITU };

// launch.py packs these three.
struct Settings {
  void (*fork)(void (*)(void*), void*, unsigned threads, unsigned flags);  // torch's GOMP_parallel
  int64_t n, k;
  Dtype dtype, bias_dtype;
  int64_t input_bits, rotate;
  Function function;
  int64_t experts, top_k, index_bytes, weighs_input;
  Dtype router_dtype;
  float limit, alpha, offset;
};
struct Weight {
  const uint8_t *codes, *scales, *row_ranges;
  const char* bias;
  const float* input_scale;
};
struct Call {
  int64_t threads, tokens;
  const char* x;
  char* y;
  Weight up, gate, down;
  const char *norm_weight, *residual;
  char* new_residual;
  const char *top_k_index, *top_k_weights;
  float epsilon;
};

namespace {

// Consecutive rows of the input that meet one expert.
struct Tile {
  int64_t expert, first;
  int tokens;
};

template <class T>
struct Buffer {
  T* const data;
  explicit Buffer(int64_t count)
      : data(static_cast<T*>(aligned_alloc(64, (count * sizeof(T) / 64 + 1) * 64))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { free(data); }
};

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Threads take runs of items as they become free.
template <class Body>
void parallel_for(const Settings& settings, int64_t threads, int64_t count, Body body) {
  struct Work {
    Body& body;
    int64_t count, run, next;
  } work = {body, count, ceil_div(count, 8 * threads), 0};
  const auto drain = [](void* shared) {
    Work& work = *static_cast<Work*>(shared);
    int64_t first;
    while ((first = __atomic_fetch_add(&work.next, work.run, __ATOMIC_RELAXED)) < work.count) {
      for (int64_t item = first; item < at_most(first + work.run, work.count); ++item)
        work.body(item);
    }
  };
  threads > 1 && count > 1 ? settings.fork(drain, &work, threads, 0) : drain(&work);
}

float sigmoid(float value) { return 1 / (1 + expf(-value)); }

float nonlinearity(const Settings& settings, float g) {
  const float alpha = settings.alpha;
  switch (settings.function) {
    case GELU:
      return 0.5f * g * erfcf(-0.70710678f * g);
    case GELU_TANH:
      return g * sigmoid(1.59576912f * (g + 0.044715f * g * g * g));
    case RELU2:
      return at_least(g, 0.f) * at_least(g, 0.f);
    case SILU_STEP:
      return at_most(g * sigmoid(g), settings.limit);
    case SITU:
      return alpha * tanhf(g / alpha) * sigmoid(g);
    default:
      return g * sigmoid(alpha * g);
  }
}

float gated(const Settings& settings, float gate, float up) {
  const float limit = settings.limit;
  if (settings.function == SITU) {
    up = isinf(limit) ? up : limit * tanhf(up / limit);
  } else {
    up = at_least(at_most(up, limit), -limit);
    gate = settings.function == SILU_STEP ? gate : at_most(gate, limit);
  }
  return nonlinearity(settings, gate) * (up + settings.offset);
}

Strip strip_of(const Weight& weight, const Settings& settings, int64_t expert, int64_t first_row) {
  const int64_t padded_n = ceil_div(settings.n, 32) * 32, blocks = ceil_div(settings.k, 256) * 8;
  const int64_t scale_rows = ceil_div(settings.n, 256) * 256;
  const uint8_t* codes = weight.codes + expert * padded_n * blocks * 16;
  Strip strip;
  strip.blocks = settings.k / BLOCK;
  strip.following_codes = codes + (first_row + STRIP_ROWS) * blocks * 16;
  for (int half = 0; half < 2; ++half) {
    const int64_t row = first_row + half * LANES;
    const Halves ranges = read<Halves>(weight.row_ranges + 2 * (expert * padded_n + row));
    strip.halves[half] = {
        codes + row / 16 * blocks * 256 + row % 16 * 16,
        weight.scales + (expert * scale_rows + row / 32 * 32) * blocks + row % 16 * 4,
        int(row % 32 / 16),
        __builtin_convertvector(ranges, Ints) & 0xFF,
        __builtin_convertvector(ranges, Ints) >> 8 > 1,
    };
  }
  return strip;
}

// The sums of a strip and a tile, with their scales and the bias.
template <class Format>
void sum_tile(const Settings& settings, const Weight& weight, Staged<Format> x,
              const TokenTerms* terms, Tile tile, int64_t first_row, Floats (*results)[2]) {
  const Strip strip = strip_of(weight, settings, tile.expert, first_row);
  sum_strip(strip, x, tile.first, tile.tokens, results);
  for (int half = 0, row = 0; half < 2 && first_row + row < settings.n; ++half, row += LANES) {
    const Rows& rows = strip.halves[half];
    const Floats powers = Floats(at_least(rows.tops << 23, splat(1 << 22)));
    const int64_t column = first_row + row;
    const Floats bias = weight.bias ? load(settings.bias_dtype, weight.bias,
                                           tile.expert * settings.n + column, settings.n - column)
                                    : Floats{};
    for (int token = 0; token < tile.tokens; ++token) {
      const auto [scale, has_tiny] = terms[tile.first + token];
      const Floats sums = results[token][half], factors = powers * scale;
      const Ints size = magnitude_bits(sums), factor_bits = magnitude_bits(factors);
      // Where float32 may have overflowed or underflowed on the way.
      const Ints is_doubtful = rows.is_wide | (at_least(size, factor_bits) >= INFINITY_BITS) |
                               (size < (has_tiny ? TINY_BITS : 0)) |
                               ((factor_bits < 1 << 23) & (size > 0));
      Floats scaled = sums * factors;
      if (largest(-is_doubtful) && !isnan(scale)) {
        for (int lane = 0; lane < LANES; ++lane) {
          if (!is_doubtful[lane]) continue;
          scaled[lane] = scale * sum_exactly(rows, lane, strip.blocks, x, tile.first + token);
        }
      }
      results[token][half] = scaled + bias;
    }
  }
}

// One projection of `rows` tokens, which `token_at(row)` describes. False if memory ran out.
template <class Format, class TokenAt>
bool project(const Settings& settings, int64_t threads, const Weight& up, const Weight& gate,
             const Tile* tiles, int64_t tile_count, int64_t rows, TokenAt token_at, char* y) {
  const int64_t n = settings.n, chunks = ceil_div(settings.k, BLOCK * CHUNK_BLOCKS);
  constexpr int CHUNK_STEPS = Staged<Format>::CHUNK_STEPS;
  const Buffer<uint32_t> words((chunks * rows + GROUP_TOKENS) * CHUNK_STEPS);
  const Buffer<TokenTerms> terms(rows);
  if (!words.data || !terms.data) return false;
  const Staged<Format> x = {words.data, rows};
  memset(x.at(rows, (chunks - 1) * CHUNK_BLOCKS), 0, 4 * GROUP_TOKENS * CHUNK_STEPS);
  // A short last chunk leaves gaps, which the spare tokens of the chunk before it may read.
  memset(x.at(0, (chunks - 1) * CHUNK_BLOCKS), 0,
         4 * at_most<int64_t>(rows, GROUP_TOKENS) * CHUNK_STEPS);
  parallel_for(settings, rows > 8 ? threads : 1, rows, [&](int64_t row) {
    terms.data[row] = stage(token_at(row), settings.dtype, settings.k, settings.input_bits,
                            settings.rotate, x, row);
  });

  const int64_t strips = ceil_div(n, STRIP_ROWS);
  parallel_for(settings, threads, tile_count * strips, [&](int64_t item) {
    const Tile tile = tiles[item / strips];
    const int64_t first_row = item % strips * STRIP_ROWS;
    Floats ups[MAX_TILE_TOKENS + GROUP_TOKENS][2], gates[MAX_TILE_TOKENS + GROUP_TOKENS][2];
    sum_tile(settings, up, x, terms.data, tile, first_row, ups);
    if (gate.codes) sum_tile(settings, gate, x, terms.data, tile, first_row, gates);
    for (int token = 0; token < tile.tokens; ++token) {
      for (int64_t half = 0, column = first_row; half < 2 && column < n; ++half, column += LANES) {
        Floats& values = ups[token][half];
        for (int lane = 0; lane < LANES && settings.function != NONE; ++lane) {
          values[lane] = gate.codes ? gated(settings, gates[token][half][lane], values[lane])
                                    : nonlinearity(settings, values[lane]);
        }
        store(settings.dtype, y, (tile.first + token) * n + column, values, n - column);
      }
    }
  });
  return true;
}

// Cut an expert's rows into tiles of about one size. Returns the end of the list.
Tile* add_tiles(Tile* tiles, int64_t expert, int64_t first, int64_t count) {
  if (count == 0) return tiles;
  const int64_t share = ceil_div(count, ceil_div(count, MAX_TILE_TOKENS));
  const int64_t height = ceil_div(share, GROUP_TOKENS) * GROUP_TOKENS;
  for (int64_t row = 0; row < count; row += height) {
    *tiles++ = {expert, first + row, int(at_most(height, count - row))};
  }
  return tiles;
}

template <class Format>
bool dense(const Settings& settings, const Call& call) {
  const Buffer<Tile> tiles(ceil_div(call.tokens, MAX_TILE_TOKENS));
  if (!tiles.data) return false;
  const int64_t tile_count = add_tiles(tiles.data, 0, 0, call.tokens) - tiles.data;
  const auto token_at = [&](int64_t row) {
    const int64_t offset = row * settings.k * size_of(settings.dtype);
    Token token = {call.x + offset,    {}, {}, call.norm_weight, call.epsilon, {},
                   call.up.input_scale};
    if (call.residual) {
      token.residual = call.residual + offset, token.new_residual = call.new_residual + offset;
    }
    return token;
  };
  return project<Format>(settings, call.threads, call.up, call.gate, tiles.data, tile_count,
                         call.tokens, token_at, call.y);
}

template <class Format>
bool experts(const Settings& settings, const Call& call) {
  struct Pair {
    int64_t expert, row;  // its row among the sorted pairs, or -1 if it names no expert
    float weight;
  };
  const int64_t top_k = settings.top_k, count = call.tokens * top_k, hidden = settings.k;
  const int64_t size = size_of(settings.dtype);
  const Buffer<Pair> pairs(count);
  const Buffer<int64_t> order(count), next_rows(settings.experts);
  const Buffer<Tile> tiles(count);
  const Buffer<char> inner(count * settings.n * size), terms(count * hidden * size);
  if (!(pairs.data && order.data && next_rows.data && tiles.data && inner.data && terms.data)) {
    return false;
  }

  // A stable counting sort of the pairs by expert.
  memset(next_rows.data, 0, settings.experts * sizeof(int64_t));
  for (int64_t pair = 0; pair < count; ++pair) {
    const char* index = call.top_k_index + pair * settings.index_bytes;
    const int64_t expert = settings.index_bytes == 8 ? read<int64_t>(index) : read<int32_t>(index);
    const bool exists = 0 <= expert && expert < settings.experts;
    pairs.data[pair] = {expert, exists ? next_rows.data[expert]++ : -1,
                        load(settings.router_dtype, call.top_k_weights, pair, 1)[0]};
  }
  int64_t rows = 0;
  Tile* end = tiles.data;
  for (int64_t expert = 0; expert < settings.experts; ++expert) {
    const int64_t own = next_rows.data[expert];
    end = add_tiles(end, expert, rows, own);
    next_rows.data[expert] = rows, rows += own;
  }
  for (int64_t pair = 0; pair < count; ++pair) {
    Pair& each = pairs.data[pair];
    if (each.row >= 0) order.data[each.row += next_rows.data[each.expert]] = pair;
  }

  Settings second = settings;
  second.n = hidden, second.k = settings.n, second.function = NONE;
  for (int is_down = 0; is_down < 2; ++is_down) {
    const Weight& weight = is_down ? call.down : call.up;
    const auto token_at = [&](int64_t row) {
      const Pair& pair = pairs.data[order.data[row]];
      Token token = {};
      token.x = is_down ? inner.data + row * settings.n * size
                        : call.x + order.data[row] / top_k * hidden * size;
      token.router_weight = settings.weighs_input && !is_down ? &pair.weight : nullptr;
      token.static_scale = weight.input_scale ? weight.input_scale + pair.expert : nullptr;
      return token;
    };
    if (!project<Format>(is_down ? second : settings, call.threads, weight,
                         is_down ? Weight{} : call.gate, tiles.data, end - tiles.data, rows,
                         token_at, is_down ? terms.data : inner.data)) {
      return false;
    }
  }

  parallel_for(settings, call.threads, call.tokens, [&](int64_t token) {
    for (int64_t column = 0; column < hidden; column += LANES) {
      Floats total = {};
      for (int64_t choice = 0; choice < top_k; ++choice) {
        const Pair& pair = pairs.data[token * top_k + choice];
        if (pair.row < 0) continue;
        const Floats term = load(settings.dtype, terms.data, pair.row * hidden + column);
        total += settings.weighs_input ? term : term * pair.weight;
      }
      store(settings.dtype, call.y, token * hidden + column, total);
    }
  });
  return true;
}

template <class Format>
bool run(const Settings& settings, const Call& call) {
  return settings.experts ? experts<Format>(settings, call) : dense<Format>(settings, call);
}

}  // namespace

// Returns false if memory ran out.
extern "C" bool mxfp4_linear(const Settings* settings, const Call* call) {
#if defined(__AVX512BF16__)
  // Rounded inputs are exact in bfloat16, whatever their own type.
  if (settings->input_bits < 16 || settings->dtype == BFLOAT16) {
    return run<BFloat16Pairs>(*settings, *call);
  }
#endif
  return run<Float32>(*settings, *call);
}
