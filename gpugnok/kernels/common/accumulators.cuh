// Writing accumulators. gpugnok/fixedpoint.py describes the formats.
#pragma once

#include "common/common.cuh"

// A scaled sum, as the two's complement bits of its two accumulators.
struct Fixed {
  u64 high, low;
};

// Split `scaled`. If it is above `limit` or not finite, it is counted in `overflows` and dropped.
DEVICE Fixed to_fixed(double scaled, double limit, u64* overflows) {
  if (!(fabs(scaled) <= limit)) {
    atomicAdd(overflows, 1ull);
    return {0, 0};
  }
  const double whole = rint(scaled);
  return {u64(i64(whole)), u64(__double2ll_rn((scaled - whole) * (1 << LOW_BITS)))};
}

DEVICE void accumulate(Fixed& total, Fixed part) { total.high += part.high, total.low += part.low; }

// Where row i and column j >= i lie in the upper triangle of a matrix of this size.
DEVICE i64 triangle_cell(i64 i, i64 j, i64 size) { return i * (2 * size - i - 1) / 2 + j; }

// Add to sum number `at` of `count`. Most float32 sums have no low part, which saves an atomic.
DEVICE void add_fixed(u64* sums, i64 count, i64 at, Fixed value) {
  if (value.high) atomicAdd(sums + at, value.high);
  if (value.low) atomicAdd(sums + count + at, value.low);
}

// COUNT scaled sums in shared memory, which has native atomics only for 32 bits. Each 32-bit
// word has its own array, so that neighbouring sums lie in neighbouring banks.
template <int COUNT>
struct SharedSums {
  u32 words[4][COUNT];

  DEVICE void clear() {
    for (int i = threadIdx.x; i < 4 * COUNT; i += THREADS) words[i / COUNT][i % COUNT] = 0;
  }

  DEVICE void add(int sum, Fixed value) {
    add_words(0, sum, value.high);
    if (value.low) add_words(2, sum, value.low);
  }

  DEVICE Fixed get(int sum) const {
    return {u64(words[1][sum]) << 32 | words[0][sum], u64(words[3][sum]) << 32 | words[2][sum]};
  }

  DEVICE void add_words(int word, int sum, u64 value) {
    const u64 before = atomicAdd(&words[word][sum], u32(value));
    atomicAdd(&words[word + 1][sum], u32((before + value) >> 32));
  }
};

DEVICE void add_exact(u64* digits, double value, u64* overflows) {
  const u64 bits = u64(__double_as_longlong(value));
  const int exponent = int(bits >> 52) & 0x7ff;
  if (exponent == 0x7ff) {
    atomicAdd(overflows, 1ull);
    return;
  }
  const u64 mantissa = (bits & ((1ull << 52) - 1)) | (exponent ? 1ull << 52 : 0);
  const int place = exponent ? exponent : 1;
  const u64 above = mantissa >> (32 - place % 32);
  const u64 parts[3] = {u32(mantissa << (place % 32)), u32(above), above >> 32};
  UNROLL
  for (int i = 0; i < 3; ++i) {
    if (parts[i]) atomicAdd(digits + place / 32 + i, bits >> 63 ? 0 - parts[i] : parts[i]);
  }
}

DEVICE u64 ordered_key(double value) {
  const u64 bits = u64(__double_as_longlong(value));
  return bits >> 63 ? ~bits : bits | 1ull << 63;
}

// A thread block gathers its accumulators in shared memory and adds them to the device's once.
DEVICE void clear_accumulators(u64* shared, int count) {
  for (int i = threadIdx.x; i < count; i += THREADS) shared[i] = 0;
}

DEVICE void publish_accumulators(u64* accumulators, const u64* shared, int count) {
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += THREADS) {
    if (shared[i]) atomicAdd(accumulators + i, shared[i]);
  }
}
