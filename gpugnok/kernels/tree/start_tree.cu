// Open a tree's root.
//
// Thread: the first does it all.
// Moves:  no rows.
#include "tree/growth.cuh"

KERNEL start_tree(const i64* __restrict__ settings, const i64* __restrict__ seed, i64* status,
                  i64* nodes, i64* states, i64* moves, i32* targets, i64* jobs, i64* built) {
  if (threadIdx.x || blockIdx.x) return;
  const Settings& s = *as<Settings>(settings);
  const bool small = s.n_rows <= s.small_rows;
  const i64 words = small ? s.ranks * s.n_rows * s.entry_words : s.histogram_words();
  *as<Status>(status) = {1, 0, 1, words, !small, 0, 1, 0, 1};
  *as<Split>(nodes) = {};
  *as<NodeState>(states) = {
      as<Seed>(seed)->feature_key, 0, 0, NONE, 0, {-infinity(), infinity(), -1, NONE, NONE}};
  *as<Move>(moves) = {};
  *targets = small ? entries_target(0) : 0;
  *as<Job>(jobs) = {0, false, 0, small ? s.n_rows : 0, 0};
  *as<Built>(built) = {0, s.keep_depth > 0 ? 0 : NONE, NONE};
}
