// Distributes operands across lanes as CuTe's traits specify, and counts the results that the
// emulator puts at another index. It shares no index formula with fragments.h.
#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <random>

#include <fragments.h>

using cuda_emulator::NUM_LANES;

template <class Instruction>
int count_ldmatrix_mismatches(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;  // its layouts are in bits
  uint16_t rows[NUM_LANES][8];
  uint32_t registers[NUM_LANES][4];
  cuda_emulator::LdmatrixOperands operands[NUM_LANES];
  cuda_emulator::LdmatrixOperands* lanes[NUM_LANES];
  for (int lane = 0; lane < NUM_LANES; lane++) {
    for (int i = 0; i < 8; i++) rows[lane][i] = typename Traits::SrcLayout{}(lane, 16 * i) / 16;
    operands[lane] = {registers[lane], rows[lane]};
    lanes[lane] = &operands[lane];
  }
  cuda_emulator::emulate_ldmatrix(lanes, transposed);

  uint16_t elements[NUM_LANES][8];
  std::memcpy(elements, registers, sizeof elements);
  int num_mismatches = 0;
  for (int lane = 0; lane < NUM_LANES; lane++) {
    for (int i = 0; i < 8; i++) {
      if (elements[lane][i] != typename Traits::DstLayout{}(lane, 16 * i) / 16) num_mismatches++;
    }
  }
  return num_mismatches;
}

int count_mma_mismatches() {
  using Traits = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  std::mt19937 random(0);
  // Column-major. The values are integers, so that the arithmetic is exact.
  float a[16 * 16];
  float b[8 * 16];
  float c[16 * 8];
  for (float& x : a) x = int(random() % 201) - 100;
  for (float& x : b) x = int(random() % 201) - 100;
  for (float& x : c) x = int(random() % 201) - 100;
  auto pack_word = [](float low, float high) {
    return cute::bfloat16_t(low).raw() | uint32_t{cute::bfloat16_t(high).raw()} << 16;
  };

  uint32_t a_words[NUM_LANES][4];
  float accumulators[NUM_LANES][4];
  cuda_emulator::MmaOperands operands[NUM_LANES];
  cuda_emulator::MmaOperands* lanes[NUM_LANES];
  for (int lane = 0; lane < NUM_LANES; lane++) {
    auto get_a = [&](int i) { return a[Traits::ALayout{}(lane, i)]; };
    auto get_b = [&](int i) { return b[Traits::BLayout{}(lane, i)]; };
    for (int i = 0; i < 4; i++) {
      a_words[lane][i] = pack_word(get_a(2 * i), get_a(2 * i + 1));
      accumulators[lane][i] = c[Traits::CLayout{}(lane, i)];
    }
    operands[lane] = {accumulators[lane], a_words[lane],
                      {pack_word(get_b(0), get_b(1)), pack_word(get_b(2), get_b(3))}};
    lanes[lane] = &operands[lane];
  }
  cuda_emulator::emulate_mma(lanes);

  int num_mismatches = 0;
  for (int lane = 0; lane < NUM_LANES; lane++) {
    for (int i = 0; i < 4; i++) {
      const int index = Traits::CLayout{}(lane, i);
      const int m = index % 16;
      const int n = index / 16;
      float expected = c[index];
      for (int k = 0; k < 16; k++) expected += a[m + 16 * k] * b[n + 8 * k];
      if (accumulators[lane][i] != expected) num_mismatches++;
    }
  }
  return num_mismatches;
}

int main() {
  std::printf("%d %d %d\n", count_ldmatrix_mismatches<cute::SM75_U32x4_LDSM_N>(false),
              count_ldmatrix_mismatches<cute::SM75_U16x8_LDSM_T>(true), count_mma_mismatches());
}
