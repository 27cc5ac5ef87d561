// Products of bfloat16 tiles with float32 sums: PTX's mma.m16n8k16, which needs sm_80.
//
// With g = lane / 4 and t = lane % 4, a lane holds these parts of left * right + sums:
//   left   rows g, g + 8, g, g + 8; the first two at depths 2t and 2t + 1, the others 8 deeper
//   right  column g; at depths 2t and 2t + 1, and then 8 deeper
//   sums   row g at columns 2t and 2t + 1, and then row g + 8
#pragma once

#include "common/common.cuh"

constexpr int MMA_ROWS = 16, MMA_COLUMNS = 8, MMA_DEPTH = 16;

// Four pairs of bfloat16. The first of a pair is in the low half of its word.
struct alignas(16) Fragment {
  u32 at[4];
};

DEVICE float first_of(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float second_of(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

#if defined(EMULATED)
constexpr bool HAS_TENSOR_CORES = true;

DEVICE u32 round_pair(float first, float second) {
  const auto nearest_even = [](u32 bits) { return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; };
  return nearest_even(__float_as_uint(first)) | nearest_even(__float_as_uint(second)) << 16;
}

DEVICE void multiply_add(float (&sums)[4], Fragment left, u32 right, u32 deeper_right) {
  const int lane = threadIdx.x % WARP;
  const auto from = [](u32 near, u32 deep, int source) {
    return __shfl_sync(ALL_LANES, u64(deep) << 32 | near, source);
  };
  for (int t = 0; t < 4; ++t) {
    const u64 rows[] = {from(left.at[0], left.at[2], lane / 4 * 4 + t),
                        from(left.at[1], left.at[3], lane / 4 * 4 + t)};
    const u64 columns[] = {from(right, deeper_right, lane % 4 * 8 + t),
                           from(right, deeper_right, lane % 4 * 8 + 4 + t)};
    for (int i = 0; i < 4; ++i) {
      for (int shift = 0; shift < 64; shift += 16) {
        sums[i] += first_of(u32(rows[i / 2] >> shift)) * first_of(u32(columns[i % 2] >> shift));
      }
    }
  }
}
#elif __CUDA_ARCH__ >= 800
constexpr bool HAS_TENSOR_CORES = true;

DEVICE u32 round_pair(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE void multiply_add(float (&sums)[4], Fragment left, u32 right, u32 deeper_right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "r"(right),
        "r"(deeper_right));
}
#else
constexpr bool HAS_TENSOR_CORES = false;

DEVICE u32 round_pair(float, float) { return 0; }
DEVICE void multiply_add(float (&)[4], Fragment, u32, u32) {}
#endif

// Two bfloat16 parts of each value, which together keep 16 of its bits.
DEVICE void split_pair(float first, float second, u32& high, u32& low) {
  high = round_pair(first, second);
  low = round_pair(first - first_of(high), second - second_of(high));
}
