// FP8 quantization with one scale for each token, as optica/ops/fp8.py defines it.
#pragma once
#include "common.cuh"

namespace optica {

constexpr float FP8_MAX = 448.f;
constexpr float MIN_AMAX = 1e-12f;  // a token of zeros still needs a nonzero scale

struct MaxOp {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Returns the maximum absolute value. It ignores a NaN, which stays NaN in the quantized values.
DEVICE float compute_amax(const Vector& vector) {
  float amax = MIN_AMAX;
  for (float value : vector.values) amax = fmaxf(amax, fabsf(value));
  return amax;
}

DEVICE float compute_scale(float amax) { return amax * (1 / FP8_MAX); }

DEVICE uint2 quantize_vector(const Vector& vector, float amax) {
  const float factor = __fdividef(FP8_MAX, amax);
  auto pack_word = [&](int pair) {
    return pack_fp8(vector.get_pair(pair) * factor) |
           pack_fp8(vector.get_pair(pair + 1) * factor) << 16;
  };
  return {pack_word(0), pack_word(2)};
}

DEVICE void store_words(fp8* destination, uint2 low, uint2 high) {
  *reinterpret_cast<uint4*>(destination) = {low.x, low.y, high.x, high.y};
}

}  // namespace optica
