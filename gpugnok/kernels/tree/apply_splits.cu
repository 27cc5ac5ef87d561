// Give children to the nodes whose splits gain, and open the next nodes.
//
// Block:  all clear the exchange. The first does the rest, numbering with prefix sums.
// Thread: one searched node at a time, and then one waiting pair of siblings.
// Moves:  no rows.
#include "tree/constraints.cuh"

// What the pairs of siblings that have been taken need.
struct Demand {
  i64 pairs, jobs, built, words, rows;
};

// A split that waits to be taken.
struct Waiting {
  double gain;
  i64 node;

  DEVICE bool precedes(const Waiting& other) const {
    return gain > other.gain || (gain == other.gain && node < other.node);
  }
};

struct Shared {
  i64 totals[THREADS / WARP];
  Waiting waiting[THREADS / WARP];
  Demand demand;
  u64 depth;
};

struct Tree {
  const Settings& s;
  i64* nodes;
  NodeState* states;
  Move* moves;
  const Constraint* constraints;

  DEVICE i64* record(i64 node) const { return nodes + node * (SPLIT_WORDS + s.channels); }
  DEVICE i64* sums(i64 node) const { return record(node) + SPLIT_WORDS; }

  DEVICE bool may_split(i64 node) const {
    const i64* own = sums(node);
    bool mixed = true;
    for (int c = 0; c < s.n_classes; ++c) mixed &= own[GRADIENT + c] != own[HESSIAN];
    return mixed && states[node].depth != s.max_depth && own[COUNT] >= s.min_samples_split;
  }

  DEVICE void split(const Job& job, const Candidate& best, i64 left) const {
    const i64 *left_sums = reinterpret_cast<const i64*>(&best + 1), *whole = sums(job.node);
    const NodeState parent = states[job.node];
    Split& split = *as<Split>(record(job.node));
    split = best.split, split.left_child = i32(left);
    if (!s.max_leaves) moves[job.node] = move_of(split);
    const bool kept = !job.entries && parent.depth < s.keep_depth;
    const int larger = 2 * left_sums[COUNT] < whole[COUNT];
    // The smaller child's slot is told by its path, or by its number if that takes fewer slots.
    const bool numbered = s.max_leaves && 4 * s.max_leaves <= 1ll << lesser<i64>(s.keep_depth, 62);
    const i32 other_slot = !kept      ? NONE
                           : numbered ? i32(left / 2 + 1)
                                      : parent.slot + (1 << parent.depth);
    for (int side = 0; side < 2; ++side) {
      *as<Split>(record(left + side)) = {};
      moves[left + side] = {};
      const i32 slot = kept && side == larger ? parent.slot : other_slot;
      const Path path = constraints ? extended(s, parent.path, constraints[split.feature],
                                               split.rule, side, left_sums, whole)
                                    : parent.path;
      states[left + side] = {
          mix(parent.key, 1 + side), parent.depth + 1, slot, kept ? parent.slot : NONE, 0, path};
    }
    for (int c = 0; c < s.channels; ++c) {
      sums(left)[c] = left_sums[c], sums(left + 1)[c] = whole[c] - left_sums[c];
    }
  }
};

// The waiting split that gains most, or NONE.
DEVICE i64 best_waiting(const Tree& tree, i64 n_nodes, Waiting* of_warps) {
  Waiting best = {-1, NONE};
  for (i64 node = threadIdx.x; node < n_nodes; node += THREADS) {
    const Split& split = *as<Split>(tree.record(node));
    if (split.left_child && !tree.states[node].taken && split.gain > best.gain)
      best = {split.gain, node};
  }
  UNROLL
  for (int step = WARP / 2; step; step /= 2) {
    const Waiting other = {__shfl_xor_sync(ALL_LANES, best.gain, step),
                           __shfl_xor_sync(ALL_LANES, best.node, step)};
    if (other.precedes(best)) best = other;
  }
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = best;
  __syncthreads();
  for (int w = 0; w < THREADS / WARP; ++w) {
    if (of_warps[w].precedes(best)) best = of_warps[w];
  }
  return best.node;
}

// Take the best splits until one has a child to search. Gives its left child, or else `n_nodes`.
DEVICE i64 take_best(const Tree& tree, i64 n_nodes, i64& n_leaves, Shared& shared) {
  for (i64 node; (node = best_waiting(tree, n_nodes, shared.waiting)) != NONE;) {
    const Split& split = *as<Split>(tree.record(node));
    const i64 left = split.left_child;
    if (threadIdx.x == 0) {
      tree.states[node].taken = true, tree.moves[node] = move_of(split);
      if (u64(tree.states[left].depth) > shared.depth) shared.depth = tree.states[left].depth;
    }
    __syncthreads();
    if (++n_leaves == tree.s.max_leaves) break;
    if (tree.may_split(left) || tree.may_split(left + 1)) return left;
  }
  return n_nodes;
}

// How a node of a waiting pair gets its sums by bin.
enum Source { UNUSED, BUILT, DERIVED, ENTRIES };

struct Sibling {
  Source source;
  bool searched;
  i64 rows, words;
};

DEVICE void plan_pair(const Tree& tree, i64 left, Sibling& first, Sibling& second) {
  const Settings& s = tree.s;
  const auto alone = [&](i64 node) -> Sibling {
    const i64 rows = tree.sums(node)[COUNT];
    if (!tree.may_split(node)) return {UNUSED, false, rows, 0};
    if (rows <= s.small_rows) return {ENTRIES, true, rows, s.ranks * rows * s.entry_words};
    return {BUILT, true, rows, s.histogram_words()};
  };
  first = alone(left), second = alone(left + 1);
  const auto subtract = [&](Sibling& larger, Sibling& smaller) {
    if (larger.source != BUILT || tree.states[left].parent_slot == NONE) return;
    larger.source = DERIVED, larger.words = 0;
    smaller.source = BUILT, smaller.words = s.histogram_words();
  };
  if (second.rows > first.rows)
    subtract(second, first);
  else
    subtract(first, second);
}

// Each job has `parts` candidates. `extent` gets the tree's place in the result.
KERNEL apply_splits(const i64* __restrict__ settings, i64* status, const i64* candidates, i32 parts,
                    i64* nodes, i64* states, i64* moves, i32* targets, i64* jobs, i64* built,
                    u32* starts, u32* cursors, i64* __restrict__ exchange, i64* extent,
                    i64 first_node, const i64* __restrict__ constraints) {
  Shared& shared = shared_memory<Shared>();
  const Settings& s = *as<Settings>(settings);
  Status& now = *as<Status>(status);
  const i64 spent = now.spent_words;
  for (i64 at = i64(blockIdx.x) * THREADS + threadIdx.x; at < spent;
       at += i64(gridDim.x) * THREADS) {
    exchange[at] = 0;
  }
  const i64 n_jobs = blockIdx.x ? 0 : now.n_jobs;
  if (!n_jobs) return;

  const Tree tree = {s, nodes, as<NodeState>(states), as<Move>(moves), as<Constraint>(constraints)};
  const i64 candidate_words = CANDIDATE_WORDS + 2 * s.channels;
  i64 first_open = now.end_open, n_leaves = now.n_leaves, n_nodes = now.n_nodes, total;
  if (threadIdx.x == 0) shared.demand = {}, shared.depth = now.depth;
  for (i64 top = 0; top < n_jobs; top += THREADS, n_nodes += 2 * total) {
    const i64 at = lesser(top + threadIdx.x, n_jobs - 1);
    const bool own = top + threadIdx.x < n_jobs;
    const Job job = as<Job>(jobs)[at];
    const Candidate* best = as<Candidate>(candidates + at * parts * candidate_words);
    for (int part = 1; own && part < parts; ++part) {
      const Candidate* other = as<Candidate>(candidates + (at * parts + part) * candidate_words);
      if (other->score > best->score) best = other;
    }
    for (int c = 0; own && job.node == 0 && c < s.channels; ++c) {
      tree.sums(0)[c] = reinterpret_cast<const i64*>(best + 1)[s.channels + c];
    }
    const bool splits = own && best->score >= 0 &&
                        best->split.gain >= s.min_gain * double(tree.sums(0)[HESSIAN]) &&
                        (job.node || tree.may_split(0));
    const i64 through = block_prefix_sum<i64>(splits, shared.totals, total);
    if (!splits) continue;
    tree.split(job, *best, n_nodes + 2 * (through - 1));
    // Unless the best come first, nodes are in order of depth.
    if (through == total && !s.max_leaves) shared.depth = tree.states[job.node].depth + 1;
  }
  __syncthreads();

  if (s.max_leaves) first_open = take_best(tree, n_nodes, n_leaves, shared);
  const i64 stop = s.max_leaves ? lesser(first_open + 2, n_nodes) : n_nodes;
  i64 end_open = first_open;
  for (i64 taken = THREADS; taken == THREADS && end_open < stop; end_open += 2 * taken) {
    const i64 left = end_open + 2 * threadIdx.x;
    Sibling first = {}, second = {};
    if (left < stop) plan_pair(tree, left, first, second);
    const auto listed = [](const Sibling& one) { return one.source == BUILT ? one.rows : 0; };
    const Demand own = {first.searched || second.searched, first.searched + second.searched,
                        (first.source == BUILT) + (second.source == BUILT),
                        first.words + second.words, listed(first) + listed(second)};
    Demand through = shared.demand;
    const i64 counts =
        block_prefix_sum(own.pairs | own.jobs << 16 | own.built << 32, shared.totals, total);
    through.pairs += counts & 0xffff, through.jobs += counts >> 16 & 0xffff;
    through.built += counts >> 32;
    through.words += block_prefix_sum(own.words, shared.totals, total);
    through.rows += block_prefix_sum(own.rows, shared.totals, total);
    const bool fits = through.pairs <= s.max_pairs && through.words <= s.max_words;
    const bool takes = left < stop && (fits || through.pairs <= 1);
    block_prefix_sum<i64>(takes, shared.totals, taken);
    if (takes) {
      if (threadIdx.x == taken - 1) shared.demand = through;
      i64 job = through.jobs - own.jobs, list = through.built - own.built;
      i64 offset = through.words - own.words, start = through.rows - own.rows;
      const auto open = [&](i64 node, const Sibling& one, const Sibling& other) {
        const NodeState state = tree.states[node];
        targets[node] = one.source == BUILT     ? int(list)
                        : one.source == ENTRIES ? entries_target(int(job))
                                                : NONE;
        if (one.source == BUILT) {
          const bool keeps = one.searched && state.depth < s.keep_depth;
          as<Built>(built)[list] = {offset, keeps ? state.slot : NONE,
                                    other.source == DERIVED ? state.parent_slot : NONE};
          starts[list] = cursors[list] = u32(start);
          ++list, start += one.rows;
        }
        if (one.searched) {
          const bool derived = one.source == DERIVED;
          as<Job>(jobs)[job++] = {node, derived,
                                  derived ? state.slot * s.histogram_words() : offset,
                                  one.source == ENTRIES ? one.rows : 0, 0};
        }
        offset += one.words;
      };
      open(left, first, second), open(left + 1, second, first);
    }
    __syncthreads();
  }

  if (threadIdx.x == 0) {
    const Demand all = shared.demand;
    starts[all.built] = u32(all.rows);
    now.n_nodes = n_nodes, now.depth = shared.depth, now.n_jobs = all.jobs, now.words = all.words;
    now.n_built = all.built, now.first_open = first_open, now.end_open = end_open;
    now.n_leaves = n_leaves;
    if (extent) extent[0] = first_node, extent[1] = n_nodes, extent[2] = now.depth;
  }
}
