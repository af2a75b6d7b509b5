// The epilogue's activation, as `Activation` in operation.py defines it.
#pragma once
#include "ptx.cuh"

// Returns value * sigmoid(slope * argument). Beside 1 a subnormal counts for nothing, so these
// instructions can skip the care that `__expf` and `__fdividef` take of one.
__device__ inline float times_sigmoid(float value, float argument, float slope = 1) {
  float power, share;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(argument * (slope * -1.44269504f)));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(1 + power));
  return value * share;
}

__device__ inline float apply_function(const Call& call, float value) {
  switch (ACTIVATION) {
    case Function::silu:
      return times_sigmoid(value, value, call.alpha);
    case Function::gelu:
      return 0.5f * value * erfcf(value * -0.70710678f);
    case Function::gelu_tanh:  // (1 + tanh z) / 2 is sigmoid(2z)
      return times_sigmoid(value, value * (1 + 0.044715f * value * value), 1.59576912f);
    case Function::relu2:
      return max_or_nan(value, 0) * max_or_nan(value, 0);
    case Function::silu_step:
      return min_or_nan(times_sigmoid(value, value), call.limit);
    case Function::situ:
      return times_sigmoid(call.alpha * tanhf(__fdividef(value, call.alpha)), value);
    default:
      return value;
  }
}

// Without a gate, `gate` is not used.
__device__ inline float activate(const Call& call, float up, float gate) {
  if (!GATED) return apply_function(call, up);
  if (!CLAMPS) return apply_function(call, gate) * up;
  if (ACTIVATION == Function::situ) {
    if (!isinf(call.limit)) up = call.limit * tanhf(__fdividef(up, call.limit));
  } else {
    up = max_or_nan(min_or_nan(up, call.limit), -call.limit);
    if (ACTIVATION != Function::silu_step) gate = min_or_nan(gate, call.limit);
  }
  return apply_function(call, gate) * (up + call.offset);
}
