// The part of CUDA that the kernels use, for the host's C++ compiler.
// It includes no standard header, as NVRTC has none, and that keeps builds quick.
#pragma once

#define EMULATED
#define UNROLL
#define UNROLL_BY(count)
#define __global__
#define __host__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// Only `extern __shared__` is emulated. On any other variable this attribute stops the build,
// where an empty definition would quietly give each thread a copy of its own.
#define __shared__ __attribute__((weak))

namespace emulator {

using Word = unsigned long long;

struct Index {
  unsigned x;
};

// Each is constant for as long as a CUDA thread lives.
__attribute__((const)) Index thread_index();
__attribute__((const)) Index block_index();
__attribute__((const)) Index block_size();
__attribute__((const)) Index grid_size();

void sync_block();
void sync_warp();
Word shuffle(unsigned mask, Word value, unsigned source_lane);
Word atomic_add(Word* cell, Word value);
unsigned atomic_add(unsigned* cell, unsigned value);
Word atomic_max(Word* cell, Word value);
unsigned ballot(unsigned mask, bool vote);
void begin_copy(void* to, const void* from);
void await_copies();

// The bits of the next launch argument.
Word next_argument();

template <class T>
__forceinline__ T from_word(Word word) {
  T value;
  __builtin_memcpy(&value, &word, sizeof(T));
  return value;
}

template <class T>
__forceinline__ Word to_word(T value) {
  Word word = 0;
  __builtin_memcpy(&word, &value, sizeof(T));
  return word;
}

// Braces, unlike a call's parentheses, evaluate their arguments from left to right.
struct Call {
  template <class... Parameters>
  Call(void (*kernel)(Parameters...), Parameters... arguments) {
    kernel(arguments...);
  }
};

template <class... Parameters>
void call(void (*kernel)(Parameters...)) {
  Call{kernel, from_word<Parameters>(next_argument())...};
}

}  // namespace emulator

#define threadIdx (emulator::thread_index())
#define blockIdx (emulator::block_index())
#define blockDim (emulator::block_size())
#define gridDim (emulator::grid_size())

__forceinline__ void __syncthreads() { emulator::sync_block(); }
__forceinline__ void __syncwarp() { emulator::sync_warp(); }

template <class T>
__forceinline__ T __shfl_sync(unsigned mask, T value, int lane) {
  return emulator::from_word<T>(emulator::shuffle(mask, emulator::to_word(value), lane % 32u));
}

template <class T>
__forceinline__ T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ flip);
}

__forceinline__ unsigned __ballot_sync(unsigned mask, bool vote) {
  return emulator::ballot(mask, vote);
}

// A ballot for each bit that is set in any lane's value.
__forceinline__ unsigned __match_any_sync(unsigned mask, unsigned value) {
  unsigned peers = mask;
  for (; __ballot_sync(mask, value); value >>= 1) {
    const unsigned odd = __ballot_sync(mask, value & 1);
    peers &= value & 1 ? odd : ~odd;
  }
  return peers;
}

// Integer atomics only: a float atomic would make a sum depend on timing, so it does not compile.
__forceinline__ emulator::Word atomicAdd(emulator::Word* cell, emulator::Word value) {
  return emulator::atomic_add(cell, value);
}
__forceinline__ unsigned atomicAdd(unsigned* cell, unsigned value) {
  return emulator::atomic_add(cell, value);
}
__forceinline__ emulator::Word atomicMax(emulator::Word* cell, emulator::Word value) {
  return emulator::atomic_max(cell, value);
}

__forceinline__ float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
__forceinline__ float fmin(float a, float b) { return __builtin_fminf(a, b); }
__forceinline__ float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
__forceinline__ float fabs(float a) { return __builtin_fabsf(a); }
__forceinline__ float sqrt(float a) { return __builtin_sqrtf(a); }
__forceinline__ float exp(float a) { return __builtin_expf(a); }
__forceinline__ float log(float a) { return __builtin_logf(a); }
__forceinline__ float tanh(float a) { return __builtin_tanhf(a); }
__forceinline__ float log1p(float a) { return __builtin_log1pf(a); }
__forceinline__ double exp(double a) { return __builtin_exp(a); }
__forceinline__ double log(double a) { return __builtin_log(a); }
__forceinline__ double tanh(double a) { return __builtin_tanh(a); }
__forceinline__ double log1p(double a) { return __builtin_log1p(a); }
__forceinline__ double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
__forceinline__ double fmin(double a, double b) { return __builtin_fmin(a, b); }
__forceinline__ double fmax(double a, double b) { return __builtin_fmax(a, b); }
__forceinline__ double fabs(double a) { return __builtin_fabs(a); }
__forceinline__ double sqrt(double a) { return __builtin_sqrt(a); }
__forceinline__ double rint(double a) { return __builtin_rint(a); }

__forceinline__ unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const emulator::Word bytes = emulator::Word(high) << 32 | low;
  unsigned chosen = 0;
  for (int at = 0; at < 4; ++at) chosen |= (bytes >> 8 * (selector >> 4 * at & 7) & 255) << 8 * at;
  return chosen;
}
__forceinline__ int __popc(unsigned a) { return __builtin_popcount(a); }
__forceinline__ unsigned __float_as_uint(float a) { return emulator::to_word(a); }
__forceinline__ float __uint_as_float(unsigned a) { return emulator::from_word<float>(a); }
__forceinline__ long long __double2ll_rn(double a) { return (long long)__builtin_rint(a); }
__forceinline__ long long __double_as_longlong(double a) { return emulator::to_word(a); }
__forceinline__ double __longlong_as_double(long long a) { return emulator::from_word<double>(a); }
