// A small split-K GEMM with one of everything that a kernel can get wrong: waits, a barrier, fences,
// a scale byte and a mask. Each workgroup takes 16 tokens by 32 columns by 256 of K, each of its two
// waves takes 128 of that, and the last workgroup to arrive adds up the splits.

typedef int Operand __attribute__((ext_vector_type(8)));
typedef int Codes __attribute__((ext_vector_type(4)));
typedef float Sums __attribute__((ext_vector_type(4)));

__attribute__((device)) Operand widen(Codes codes) {
  return __builtin_shufflevector(codes, codes, 0, 1, 2, 3, -1, -1, -1, -1);
}

// The input is plain, the weight is preshuffled, and N is 32.
extern "C" __attribute__((global, amdgpu_flat_work_group_size(128, 128))) void specimen(
    const Codes* x, const unsigned char* x_scales, const Codes* weight,
    const unsigned short* weight_scales, __bf16* y, Sums* partials, int* arrivals, int tokens,
    int splits) {
  __attribute__((shared)) Sums exchange[2][2][64];
  __attribute__((shared)) int arrived;
  const int thread = __builtin_amdgcn_workitem_id_x(), lane = thread % 64, wave = thread / 64;
  const int split = __builtin_amdgcn_workgroup_id_x(), blocks = 8 * splits;
  const int token = lane % 16, block = 8 * split + 4 * wave + lane / 16;

  Codes inputs = {};
  int input_scale = 0;
  if (token < tokens) {
    inputs = x[token * blocks + block];
    input_scale = x_scales[token * blocks + block];
  }
  const int scales = weight_scales[(split * 64 + lane) * 2 + wave];
  const Codes* weights = weight + block * 16 + lane % 16;
  exchange[0][wave][lane] = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
      widen(weights[0]), widen(inputs), Sums{}, 4, 4, 0, scales, 0, input_scale);
  exchange[1][wave][lane] = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
      widen(weights[blocks * 16]), widen(inputs), Sums{}, 4, 4, 1, scales, 0, input_scale);
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");

  partials[split * 128 + thread] = exchange[wave][0][lane] + exchange[wave][1][lane];
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  __builtin_amdgcn_s_barrier();
  if (thread == 0) {
    arrived = __hip_atomic_fetch_add(arrivals, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  }
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
  if (arrived != splits - 1) return;

  Sums total = {};
  for (int index = 0; index < splits; ++index) total += partials[index * 128 + thread];
  for (int column = 0; column < 4 && token < tokens; ++column) {
    y[token * 32 + wave * 16 + lane / 16 * 4 + column] = total[column];
  }
}
