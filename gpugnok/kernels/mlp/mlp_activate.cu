// Activate a wide layer in place, and set its spare columns to 1. With `sums`, go the other way:
// replace the layer's values by those sums times the activation's slope.
//
// Thread: one value at a time.
// Moves:  a value in and out, and its sum.
#include "mlp/mlp.cuh"

KERNEL mlp_activate(real* __restrict__ layer, const real* __restrict__ sums, i32 size, i32 width,
                    i32 pitch, i32 activation) {
  for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < u32(size); i += gridDim.x * THREADS) {
    if (i % pitch >= u32(width)) {
      layer[i] = 1;
    } else {
      layer[i] = sums ? pass_back(activation, layer[i], sums[i]) : activate(activation, layer[i]);
    }
  }
}
