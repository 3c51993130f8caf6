// The effect of ldmatrix and mma.m16n8k16 on a warp's registers, as the PTX ISA specifies it.
// check_fragments.cpp tests these layouts against CuTe's.
#pragma once
#include <cstdint>
#include <cstring>

namespace cuda_emulator {

constexpr int NUM_LANES = 32;

inline float bits_to_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// One lane's operands of an ldmatrix.
struct LdmatrixOperands {
  uint32_t* words;      // 4, one from each matrix
  const uint16_t* row;  // 8 elements
};

inline void emulate_ldmatrix(LdmatrixOperands* const* lanes, bool transposed) {
  for (int matrix = 0; matrix < 4; matrix++) {
    auto get_element = [&](int row, int column) -> uint32_t {
      return transposed ? lanes[8 * matrix + column]->row[row]
                        : lanes[8 * matrix + row]->row[column];
    };
    for (int lane = 0; lane < NUM_LANES; lane++) {
      const int row = lane / 4;
      const int column = lane % 4 * 2;
      lanes[lane]->words[matrix] = get_element(row, column) | get_element(row, column + 1) << 16;
    }
  }
}

// One lane's operands of c += a b.
struct MmaOperands {
  float* c;           // 4
  const uint32_t* a;  // 4
  uint32_t b[2];
};

inline void emulate_mma(MmaOperands* const* lanes) {
  float a[16][16];
  float b[16][8];
  float c[16][8] = {};
  for (int lane = 0; lane < NUM_LANES; lane++) {
    const int group = lane / 4;
    const int pair = lane % 4 * 2;
    for (int i = 0; i < 4; i++) {
      float* const destination = &a[group + i % 2 * 8][pair + i / 2 * 8];
      destination[0] = bits_to_float(lanes[lane]->a[i] << 16);
      destination[1] = bits_to_float(lanes[lane]->a[i] & 0xffff0000);
    }
    for (int i = 0; i < 2; i++) {
      b[pair + i * 8][group] = bits_to_float(lanes[lane]->b[i] << 16);
      b[pair + i * 8 + 1][group] = bits_to_float(lanes[lane]->b[i] & 0xffff0000);
    }
  }
  for (int k = 0; k < 16; k++) {
    for (int m = 0; m < 16; m++) {
      for (int n = 0; n < 8; n++) c[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < NUM_LANES; lane++) {
    for (int i = 0; i < 4; i++) lanes[lane]->c[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

}  // namespace cuda_emulator
