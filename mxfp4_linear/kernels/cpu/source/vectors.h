// Vectors of the target's width, and loads and stores of the three float types.
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16;
#define EACH_LANE(f)                                                                             \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), \
      f(15)
#elif defined(__AVX2__)
constexpr int LANES = 8;
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
constexpr int LANES = 4;
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

// Lane i of the result is lane `from(i)` of the two vectors side by side.
#if defined(__clang__)
#define SHUFFLE(a, b, from) __builtin_shufflevector(a, b, EACH_LANE(from))
#else
#define SHUFFLE(a, b, from) __builtin_shuffle(a, b, Ints{EACH_LANE(from)})
#endif
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef double Doubles __attribute__((vector_size(8 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

enum Dtype : int64_t { BFLOAT16, FLOAT16, FLOAT32 };
constexpr int32_t INFINITY_BITS = 0x7F800000;
constexpr uint32_t SIGN = 0x80000000;

template <class T>
INLINE T read(const void* address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}

// Comparisons with a NaN are false, so these keep one in `a`.
template <class T>
INLINE T at_most(T a, T b) {
  return a > b ? b : a;
}
template <class T>
INLINE T at_least(T a, T b) {
  return a < b ? b : a;
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(int32_t value) { return value + Ints{}; }
INLINE Ints magnitude_bits(Floats values) { return Ints(values) & 0x7FFFFFFF; }
INLINE int64_t size_of(Dtype dtype) { return dtype == FLOAT32 ? 4 : 2; }

// Each lane gets the value of the lane whose number differs in the bit `DISTANCE`.
template <int DISTANCE, class Vector>
INLINE Vector exchanged(Vector values) {
#define PARTNER(lane) lane ^ DISTANCE
  return SHUFFLE(values, values, PARTNER);
}

template <int DISTANCE = LANES / 2>
INLINE int32_t largest(Ints values) {
  if constexpr (DISTANCE > 0) {
    return largest<DISTANCE / 2>(at_least(values, exchanged<DISTANCE>(values)));
  }
  return values[0];
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
  return a * b + c;
#endif
}

// Round to nearest even in a small float format, which saturates at `max`. Adding a number whose
// last bit is the format's step does the rounding.
INLINE Floats round_to_format(Floats values, int mantissa_bits, float min_normal, float max) {
  const Floats magnitudes = at_most(Floats(magnitude_bits(values)), splat(max));
  const Floats binade = Floats(Ints(at_least(magnitudes, splat(min_normal))) & INFINITY_BITS);
  const Floats magic = binade * float(1 << (23 - mantissa_bits));
  return Floats(Words(magnitudes + magic - magic) | (Words(values) & SIGN));
}

INLINE Floats round_to(Dtype dtype, Floats values) {
  if (dtype == FLOAT32) return values;
  const Words bits = Words(values);
  Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
  if (dtype == FLOAT16) {
    const Floats finite = round_to_format(values, 10, 0x1p-14f, 65536);
    rounded =
        Floats(magnitude_bits(finite)) > 65504 ? (bits & SIGN) | INFINITY_BITS : Words(finite);
  }
  return values == values ? Floats(rounded) : splat(__builtin_nanf(""));
}

// Element `index` and those after it. Lanes from `count` on are zero, and their memory is not read.
INLINE Floats load(Dtype dtype, const char* base, int64_t index, int64_t count = LANES) {
  const char* source = base + index * size_of(dtype);
  char padded[sizeof(Floats)];
  if (count < LANES) {
    memset(padded, 0, sizeof padded);
    source = static_cast<char*>(memcpy(padded, source, count * size_of(dtype)));
  }
  if (dtype == FLOAT32) return read<Floats>(source);
  const Words bits = __builtin_convertvector(read<Halves>(source), Words);
  if (dtype == BFLOAT16) return Floats(bits << 16);
  const Ints rest = Ints(bits & 0x7FFF);
  const Ints subnormal = Ints(__builtin_convertvector(rest, Floats) * 0x1p-24f);
  const Ints normal = (rest << 13) + (rest >= 0x7C00 ? splat(224 << 23) : splat(112 << 23));
  return Floats(Words(rest < 0x400 ? subnormal : normal) | (bits << 16 & SIGN));
}

INLINE void store(Dtype dtype, char* base, int64_t index, Floats values, int64_t count = LANES) {
  values = round_to(dtype, values);
  Words bits = Words(values) >> 16;
  if (dtype == FLOAT16) {
    const Ints rest = magnitude_bits(values);
    const Ints subnormal = Ints(Floats(rest) + 0.5f) & 0x3FF;  // whose last bit is 2^-24
    const Ints normal =
        (rest >> 13) - (rest >= INFINITY_BITS ? splat(224 << 10) : splat(112 << 10));
    bits = Words(rest < (113 << 23) ? subnormal : normal) | (bits & 0x8000);
  }
  const Halves halves = __builtin_convertvector(bits, Halves);
  char* target = base + index * size_of(dtype);
  if (dtype == FLOAT32) {
    count < LANES ? memcpy(target, &values, 4 * count) : memcpy(target, &values, sizeof values);
  } else {
    count < LANES ? memcpy(target, &halves, 2 * count) : memcpy(target, &halves, sizeof halves);
  }
}
