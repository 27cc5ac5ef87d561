// The state of a tree that is being grown. kernels/tree/workspace.py allocates and fills it.
#pragma once

#include "tree/trees.cuh"

struct Settings {
  i64 n_rows, n_outputs, n_classes, channels, n_features, n_groups, n_cells, entry_words;
  i64 n_thresholds;
  i64 ranks, small_rows, keep_depth, max_pairs, max_words;
  i64 max_depth, min_samples_split, min_samples_leaf, max_features, shuffle;
  double min_child_hessian, l2, cat_smooth, level_cost, min_gain;
  i64 max_leaves, entropy, pairwise;

  DEVICE i64 histogram_words() const { return channels * n_cells; }
};

struct Seed {
  u64 output, row_key, feature_key;
};

// The nodes from `first_open` to `end_open` are taken in this turn. Those after them wait.
struct Status {
  i64 n_nodes, depth, n_jobs, words, n_built, first_open, end_open;
  // The length of the exchange whose splits have been found, and which is to be cleared.
  i64 spent_words;
  // Best first: the leaves of the splits that have been taken.
  i64 n_leaves;
};

constexpr int NONE = -1;

// What the splits above a node leave it: bounds on values, and the sets with all its columns.
struct Path {
  double lower, upper;
  i64 sets;
  // The root's column, and the last other one. Each is NONE until there is one.
  i32 first_column, second_column;
};

struct NodeState {
  u64 key;
  // `slot` is where its histogram is if it keeps one. `parent_slot` is NONE unless its parent did.
  i32 depth, slot, parent_slot;
  // Best first: whether its split is a part of the tree.
  i32 taken;
  Path path;
};

// A node whose split is searched for. Its histogram or its entries begin at `offset`: in the kept
// histograms if it is derived, and else in the exchange.
struct Job {
  i64 node, derived, offset;
  // The rows for which each rank has room, or zero for a histogram.
  i64 entries;
  // How many entries this rank has written.
  u64 written;
};

// A histogram that is built from a list of rows. It is copied to one slot, and subtracted from
// its parent's in another, unless these are NONE.
struct Built {
  i64 offset;
  i32 keep_slot, parent_slot;
};

// An open node's target is the number of its list of rows, NONE, or this for its job's entries.
DEVICE int entries_target(int job) { return NONE - 1 - job; }

// The best split among some of a node's features. Its left child's sums follow, then the node's.
struct Candidate {
  double score;
  Split split;
};
constexpr int CANDIDATE_WORDS = sizeof(Candidate) / 8;

template <class T>
DEVICE T* as(i64* words) {
  return reinterpret_cast<T*>(words);
}

template <class T>
DEVICE const T* as(const i64* words) {
  return reinterpret_cast<const T*>(words);
}

// The sum over this thread and those before it. `totals` has room for each warp's.
template <class T>
DEVICE T block_prefix_sum(T value, T* totals, T& total) {
  const int warp = threadIdx.x / WARP;
  value = warp_prefix_sum(value);
  if (threadIdx.x % WARP == WARP - 1) totals[warp] = value;
  __syncthreads();
  total = 0;
  for (int w = 0; w < THREADS / WARP; ++w) total += totals[w], value += w < warp ? totals[w] : 0;
  __syncthreads();
  return value;
}
