// The bias, and operation.Activation from the card's exp2 and reciprocal. No math library is
// linked.
#pragma once

#include "common.h"

namespace mxfp4 {

// These two keep a NaN.
MXFP4_INLINE float at_most(float value, float limit) { return value > limit ? limit : value; }
MXFP4_INLINE float at_least(float value, float limit) { return value < limit ? limit : value; }

MXFP4_INLINE float decay(float value) { return __builtin_amdgcn_exp2f(value * -1.44269504f); }

MXFP4_INLINE float sigmoid(float value) { return __builtin_amdgcn_rcpf(1 + decay(value)); }

// limit * tanh(value / limit). Near zero the sigmoid's form would cancel, so a series takes over.
MXFP4_INLINE float soft_limit(float value, float limit) {
  const float ratio = value * (1 / limit), square = ratio * ratio;
  const float series = 1 + square * (-1 / 3.0f + square * (2 / 15.0f - square * (17 / 315.0f)));
  return square < 1 / 16.0f ? value * series : limit * (2 * sigmoid(2 * ratio) - 1);
}

// By Abramowitz and Stegun's formula 7.1.26 for erf, which is within 1.5e-7.
MXFP4_INLINE float normal_distribution(float value) {
  const float t = __builtin_amdgcn_rcpf(1 + 0.3275911f * 0.70710678f * __builtin_fabsf(value));
  const float series =
      0.254829592f +
      t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const float tail = t * series * decay(value * value / 2) / 2;
  return value < 0 ? tail : 1 - tail;
}

MXFP4_INLINE float bend(float g) {
  switch (FUNCTION) {
    case Function::none:
      return g;
    case Function::silu:
      return g * sigmoid(ALPHA * g);
    case Function::gelu:
      return g * normal_distribution(g);
    case Function::gelu_tanh:
      return g * sigmoid(1.59576912f * (g + 0.044715f * g * g * g));  // (8 / pi)^0.5
    case Function::relu2:
      return at_least(g, 0) * at_least(g, 0);
    case Function::silu_step:
      return at_most(g * sigmoid(g), LIMIT);
    case Function::situ:
      return soft_limit(g, ALPHA) * sigmoid(g);
  }
}

MXFP4_INLINE Bias bias_of_row(const WeightTensors& weight, u32 row) {
  const Window window(reinterpret_cast<const char*>(weight.bias), N * sizeof(Bias));
  return window.load<Bias>(row * sizeof(Bias));
}

MXFP4_INLINE float activate(float gate, float up) {
  // Unquantized, an Inf in a token gives infinite sums, which a limit would make finite again.
  if constexpr (INPUT_BITS == 16 && FUNCTION != Function::none) up += up * 0;
  if constexpr (!GATED) return bend(up);
  if constexpr (LIMIT < __builtin_inff()) {
    const bool is_soft = FUNCTION == Function::situ;
    up = is_soft ? soft_limit(up, LIMIT) : at_least(at_most(up, LIMIT), -LIMIT);
    if (!is_soft && FUNCTION != Function::silu_step) gate = at_most(gate, LIMIT);
  }
  return bend(gate) * (up + OFFSET);
}

}  // namespace mxfp4
