// Add trees' SHAP values to each row's. gpugnok/ops/tree/shap.py gives the formula and the tables.
//
// Thread: one row, at its warp's leaves. It walks up from a leaf, and keeps the deepest edge of
//         each distinct column, negated if the row fails a condition on that column. Then it
//         integrates, with POINT_GROUP points in registers. Its sums are its own, in scratch.
// Warp:   32 rows at one leaf, so no lane branches apart and the trees' loads are broadcast.
// Block:  32 rows at a time. Its warps take the leaves in turn, and their sums are added in order.
// Moves:  the row's bins, and its values in and out. The trees and the scratch stay in the cache.
#include "common/common.cuh"

constexpr int MASK_WORDS = 8, WARPS = THREADS / WARP;

struct alignas(8) Edge {
  i32 parent, feature, rule, right, slot, column;
};

struct Leaf {
  i32 node, slots, output;
};

struct alignas(16) Point {
  double t, complement, weight, unmet_weight;
};

struct Shared {
  i32 paths[SHARED_SLOTS * THREADS];
};

DEVICE void trace(const Edge* edges, const u32* masks, const unsigned char* bins, Leaf leaf,
                  i32* path) {
  for (int j = 0; j < leaf.slots; ++j) path[j * THREADS] = 0;
  int at = leaf.node;
  for (Edge edge = edges[at]; edge.parent >= 0; edge = edges[at = edge.parent]) {
    const int bin = bins[edge.feature];
    const bool taken =
        (masks[i64(edge.rule) * MASK_WORDS + bin / 32] >> bin % 32 & 1) == edge.right;
    const int known = path[edge.slot * THREADS], deepest = known ? known : at;
    path[edge.slot * THREADS] = taken || deepest < 0 ? deepest : -deepest;
  }
}

// One group of a rule's points, for every column of a traced path.
DEVICE void integrate(const Edge* edges, const double* shares, const i32* path, int slots,
                      const Point* group, const double* values, int leaf_size, int outputs,
                      double* sums) {
  double t[POINT_GROUP], complement[POINT_GROUP], product[POINT_GROUP], unmet = 0;
  UNROLL
  for (int q = 0; q < POINT_GROUP; ++q) {
    t[q] = group[q].t, complement[q] = group[q].complement, product[q] = 1;
  }
  for (int j = 0; j < slots; ++j) {
    const int edge = path[j * THREADS];
    const double z = shares[edge < 0 ? -edge : edge];
    UNROLL
    for (int q = 0; q < POINT_GROUP; ++q) product[q] *= fma(z, complement[q], edge < 0 ? 0 : t[q]);
  }
  UNROLL
  for (int q = 0; q < POINT_GROUP; ++q) {
    unmet = fma(product[q], -group[q].unmet_weight, unmet);
    product[q] *= group[q].weight;
  }
  for (int j = 0; j < slots; ++j) {
    const int edge = path[j * THREADS], at = edge < 0 ? -edge : edge;
    const double z = shares[at];
    // The points' fractions share a denominator, which saves all divisions but one.
    double numerator = 0, denominator = 1;
    UNROLL
    for (int q = 0; q < POINT_GROUP; ++q) {
      const double factor = fma(z, complement[q], t[q]);
      numerator = fma(numerator, factor, product[q] * denominator);
      denominator *= factor;
    }
    const double met = (1 - z) * numerator / denominator, term = edge < 0 ? unmet : met;
    double* cell = sums + i64(edges[at].column) * outputs * THREADS;
    for (int c = 0; c < leaf_size; ++c) {
      if (values[c] != 0) cell[c * THREADS] = fma(term, values[c], cell[c * THREADS]);
    }
  }
}

KERNEL add_shap_values(const unsigned char* __restrict__ bins, i64 n, i32 pitch,
                       const i32* __restrict__ edges, const double* __restrict__ shares,
                       const u32* __restrict__ masks, const i32* __restrict__ leaves,
                       const double* __restrict__ values, const double* __restrict__ points,
                       const i32* __restrict__ columns, i32 n_leaves, i32 leaf_size, i32 n_columns,
                       i32 outputs, i32 width, i32 most_slots, i32* long_paths, double* scratch,
                       double* __restrict__ out) {
  const Edge* table = reinterpret_cast<const Edge*>(edges);
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const i64 cells = i64(n_columns) * outputs;
  double* sums = scratch + blockIdx.x * cells * THREADS;
  i32* path = threadIdx.x + (long_paths ? long_paths + i64(blockIdx.x) * most_slots * THREADS
                                        : shared_memory<Shared>().paths);

  for (i64 top = i64(blockIdx.x) * WARP; top < n; top += i64(gridDim.x) * WARP) {
    const i64 row = top + lane;
    for (i64 cell = 0; cell < cells; ++cell) sums[cell * THREADS + threadIdx.x] = 0;
    for (int k = warp; k < n_leaves && row < n; k += WARPS) {
      const Leaf leaf = reinterpret_cast<const Leaf*>(leaves)[k];
      trace(table, masks, bins + row * pitch, leaf, path);
      const int n_points = ceil_div(leaf.slots, 2 * POINT_GROUP) * POINT_GROUP;
      const Point* rule =
          reinterpret_cast<const Point*>(points) + i64(n_points) * (n_points - 1) / 2;
      for (int q = 0; q < n_points; q += POINT_GROUP) {
        integrate(table, shares, path, leaf.slots, rule + q, values + i64(k) * leaf_size, leaf_size,
                  outputs, sums + i64(leaf.output) * THREADS + threadIdx.x);
      }
    }
    __syncthreads();
    for (i64 cell = warp; cell < cells && row < n; cell += WARPS) {
      double total = 0;
      UNROLL
      for (int w = 0; w < WARPS; ++w) total += sums[cell * THREADS + w * WARP + lane];
      out[(row * width + columns[cell / outputs]) * outputs + cell % outputs] += total;
    }
    __syncthreads();
  }
}
