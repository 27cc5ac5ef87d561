// Types and helpers for every kernel.
//
// A kernel is built for one float type and shape, which arrive as macros. Builds turn contraction
// off, so a multiply-add is fused only where the source says fma(), here and in the CPU kernel
// alike.
#pragma once

using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;
using real = REAL;

#ifndef EMULATED
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)
#endif

#define DEVICE __device__ __forceinline__

// Each file holds one kernel, named like the file. The launcher reads its parameter list.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

// Values in a 16-byte load.
constexpr int FULL_PACK = 16 / sizeof(real);

template <class T>
__host__ __device__ constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

__host__ __device__ constexpr int ceil_div(int amount, int unit) {
  return (amount + unit - 1) / unit;
}

// The longest pack that divides a row, and so is aligned in every row.
__host__ __device__ constexpr int pack_length(int width) {
  return width % FULL_PACK == 0 ? FULL_PACK : width % 2 == 0 ? 2 : 1;
}

// N neighbouring values that move in one instruction.
template <int N>
struct alignas(N * sizeof(real)) Pack {
  real at[N];
};

template <int N>
DEVICE Pack<N> load(const real* from) {
  return *reinterpret_cast<const Pack<N>*>(from);
}

template <int N>
DEVICE void store(real* to, Pack<N> values) {
  *reinterpret_cast<Pack<N>*>(to) = values;
}

template <int N>
DEVICE Pack<N> operator-(Pack<N> a, Pack<N> b) {
  UNROLL
  for (int v = 0; v < N; ++v) a.at[v] -= b.at[v];
  return a;
}

DEVICE real infinity() { return real(__longlong_as_double(0x7ff0000000000000ll)); }

// The thread block's shared memory, as one struct.
template <class Shared>
DEVICE Shared& shared_memory() {
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the launcher reserves too little shared memory");
  extern __shared__ __align__(16) unsigned char shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

// Every lane gets the same sum, added in a fixed order.
template <class T>
DEVICE T warp_sum(T value) {
  UNROLL
  for (int step = WARP / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

// The sum over this lane and those below it.
template <class T>
DEVICE T warp_prefix_sum(T value) {
  const int lane = threadIdx.x % WARP;
  UNROLL
  for (int step = 1; step < WARP; step *= 2) {
    const T below = __shfl_sync(ALL_LANES, value, (lane + WARP - step) % WARP);
    if (lane >= step) value += below;
  }
  return value;
}

// A warp asks for COUNT values to be brought to the L2 cache, a line of 128 bytes to a lane.
template <int COUNT>
DEVICE void prefetch(const real* from) {
#ifndef EMULATED
  constexpr int LINE = 128 / sizeof(real);
  UNROLL
  for (int first = 0; first < COUNT; first += WARP * LINE) {
    const int at = first + threadIdx.x % WARP * LINE;
    if (at < COUNT) asm volatile("prefetch.global.L2 [%0];" ::"l"(from + at));
  }
#endif
}

// Copies of 16 bytes from global to shared memory. From sm_80 on they bypass the registers, so a
// whole tile can be in flight at once. A thread's copies have landed after its await_copies().
#if defined(EMULATED)
DEVICE void begin_copy(real* to, const real* from) { emulator::begin_copy(to, from); }
DEVICE void await_copies() { emulator::await_copies(); }
#elif __CUDA_ARCH__ >= 800
DEVICE void begin_copy(real* to, const real* from) {
  const u32 address = u32(__cvta_generic_to_shared(to));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
}
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
DEVICE void begin_copy(real* to, const real* from) { store(to, load<FULL_PACK>(from)); }
DEVICE void await_copies() {}
#endif
