// The best split of each open node. gpugnok/ops/tree/growth.py gives the score and the rules.
//
// Block:  one part of one node's features. Its warps take the next few, until enough have been
//         searched. Where nodes are few, they are cut into more parts, to fill the device.
// Warp:   one feature, as column_scan.cuh describes.
// Thread: the splits after each of its places, with missing values left and right.
// Moves:  no rows; the node's histogram in, and one candidate out.
//
// Only the GENERAL kernel has entropy and constraints.
#include "tree/column_scan.cuh"
#include "tree/constraints.cuh"
#include "tree/entropy.cuh"

constexpr int WARPS = THREADS / WARP;

struct Shared {
  WarpRoom rooms[WARPS];
  double scores[WARPS];
  // The feature's bins that the best split so far sends right.
  u32 mask[MASK_WORDS];
};

// The scores of a feature that is constant in the node, and of one with no allowed split.
constexpr double CONSTANT = -2, NO_SPLIT = -1;

struct Choice {
  double score;
  // The last place on the left, plus BINS if missing values go right.
  int candidate;
  i64 left_hessian;
  // A bit for each of the lane's places that has rows.
  u32 occupied;
};

// A permutation of the features: scramble a few bits, again until they name one.
DEVICE int shuffled(int turn, int width, u64 key) {
  int bits = 1;
  while (1ll << bits < width) ++bits;
  u32 x = turn;
  do {
    UNROLL
    for (int step = 0; step < 4; ++step) {
      const u32 part = key >> 16 * step & 0xffff;
      x = (x * (part >> 7 | 1) + part) & ((1u << bits) - 1);
      x ^= x >> (bits + 1) / 2;
    }
  } while (x >= u32(width));
  return x;
}

DEVICE u32 filled(const i64 (&counts)[SPAN]) {
  u32 bits = 0;
  UNROLL
  for (int s = 0; s < SPAN; ++s) bits |= u32(counts[s] != 0) << s;
  return bits;
}

DEVICE void order_categories(Column& column, double smoothing, u32 occupied) {
  const i64* whole = column.histogram.whole;
  int heaviest = GRADIENT;
  for (int c = GRADIENT + 1; c < column.histogram.channels; ++c) {
    if (whole[c] > whole[heaviest]) heaviest = c;
  }
  const double centre = double(whole[heaviest]) / double(whole[HESSIAN]);
  const double prior = smoothing * double(whole[HESSIAN]) / double(whole[COUNT]);
  i64 hessians[SPAN], values[SPAN];
  column.load(HESSIAN, hessians), column.load(heaviest, values);
  double keys[SPAN];
  UNROLL
  for (int s = 0; s < SPAN; ++s) {
    const double hessian = double(hessians[s]);
    keys[s] = (double(values[s]) - hessian * centre) / (hessian + prior);
    if (!(occupied >> s & 1)) keys[s] = infinity();
  }
  column.order_by(keys);
}

// `path` and `own` are null where nothing is constrained.
DEVICE Choice search(Column& column, const Settings& limits, const Path* path,
                     const Constraint* own) {
  if (own && !allows(limits, *path, *own)) return {CONSTANT, 0, 0, 0};
  const bool entropy = GENERAL && limits.entropy;
  const i64* whole = column.histogram.whole;
  const bool categorical = column.feature.categorical;
  i64 values[SPAN], hessians[SPAN];
  column.load(COUNT, values);
  Choice best = {NO_SPLIT, 0, 0, filled(values)};
  const int levels = warp_sum(__popc(best.occupied));
  if (levels < 2) return {CONSTANT, 0, 0, 0};
  if (categorical) {
    order_categories(column, limits.cat_smooth, best.occupied);
    column.load(COUNT, values);
    best.occupied = filled(values);
  }
  const i64 missing_rows = column.accumulate(values);
  const int sides = !categorical && missing_rows ? 2 : 1;
  const u32 ends = column.lane == 0 && !categorical ? best.occupied & ~1u : best.occupied;
  u32 allowed = 0;
  UNROLL
  for (int k = 0; k < 2 * SPAN; ++k) {
    const i64 rows = values[k % SPAN] - k / SPAN * missing_rows;
    allowed |=
        u32(ends >> k % SPAN & (lesser(rows, whole[COUNT] - rows) >= limits.min_samples_leaf)) << k;
  }
  // After the last bin, a cut parts missing values from the rest, and they have no order.
  u32 unordered = 0;
  UNROLL
  for (int s = 0; s < SPAN; ++s) unordered |= u32(values[s] == whole[COUNT]) << s;
  column.load(HESSIAN, hessians);
  const i64 missing_hessian = column.accumulate(hessians), all_hessian = whole[HESSIAN];

  UNROLL_BY(1)
  for (int side = 0; side < sides; ++side) {
    double totals[SPAN] = {};
    i64 last_whole = 0, missing = 0;
    UNROLL_BY(1)
    for (int c = GRADIENT; c < column.histogram.channels; ++c) {
      const i64 all = whole[c];
      if (column.histogram.classes && !all) continue;
      column.load(c, values);
      missing = column.accumulate(values), last_whole = all;
      UNROLL
      for (int s = 0; s < SPAN; ++s) {
        const i64 hessian = hessians[s] - side * missing_hessian,
                  value = values[s] - side * missing;
        const double a = double(hessian) + limits.l2;
        const double b = double(all_hessian - hessian) + limits.l2;
        const double gap = double(value) * b - double(all - value) * a;
        totals[s] += entropy ? mixing(value, all) : gap * gap;
      }
    }
    UNROLL
    for (int s = 0; s < SPAN; ++s) {
      const i64 hessian = hessians[s] - side * missing_hessian;
      const double left = double(hessian), right = double(all_hessian - hessian);
      if (!(allowed >> (side * SPAN + s) & 1) || fmin(left, right) < limits.min_child_hessian)
        continue;
      const double a = left + limits.l2, b = right + limits.l2;
      double score =
          entropy ? fmax(mixing(hessian, all_hessian) - totals[s], 0.0) : totals[s] / (a * b);
      if (own) {
        const i64 value = values[s] - side * missing;
        const Clipped clipped = clip_children(limits, *path, value, last_whole - value, a, b);
        const bool against = double(own->direction) * (clipped.right - clipped.left) < 0;
        score -= clipped.cost * (a + b);
        if (score < 0 || (against && !(unordered >> s & 1))) continue;
      }
      if (score > best.score)
        best = {score, side * BINS + column.lane * SPAN + s, hessian, best.occupied};
    }
  }
  UNROLL
  for (int step = WARP / 2; step; step /= 2) {
    const Choice other = {__shfl_xor_sync(ALL_LANES, best.score, step),
                          __shfl_xor_sync(ALL_LANES, best.candidate, step),
                          __shfl_xor_sync(ALL_LANES, best.left_hessian, step), best.occupied};
    const bool tied = other.score == best.score && other.candidate < best.candidate;
    if (other.score > best.score || tied) best = other;
  }
  if (categorical && levels > 2 && limits.level_cost > 0) {
    best.score -= limits.level_cost * double(levels - 2) * (double(all_hessian) + 2 * limits.l2);
    if (!(best.score > 0)) best.score = NO_SPLIT;
  }
  return best;
}

// The bits of this lane's bins that go right.
DEVICE u32 mask_bits(const Column& column, Choice choice, i64 all_hessian) {
  const int last = choice.candidate % BINS, first = column.lane * SPAN;
  const bool unseen_right = 2 * choice.left_hessian < all_hessian;
  const int occupied = warp_sum(__popc(choice.occupied));
  int next = 2 * BINS - 1 - last;  // with no bin after the last, all go left
  for (int s = SPAN - 1; s >= 0; --s) {
    if (choice.occupied >> s & 1 && first + s > last) next = first + s;
  }
  for (int step = WARP / 2; step; step /= 2)
    next = lesser(next, __shfl_xor_sync(ALL_LANES, next, step));

  u32 bits = 0;
  for (int s = 0; s < SPAN; ++s) {
    bool right = first + s > (last + next - 1) / 2;
    if (column.ordered) {
      const int place = column.room.places[first + s];
      right = place < occupied ? place > last : unseen_right;
    } else if (first + s == 0) {
      right = choice.occupied & 1 ? choice.candidate >= BINS : unseen_right;
    }
    bits |= u32(right) << s;
  }
  return bits;
}

// Negative where a split is not worth making. Mixed classes are split even for no gain, as a
// pattern such as exclusive-or shows none until the second split.
DEVICE double gain_of(const i64* left, const i64* whole, const Settings& s) {
  const auto penalised = [&](i64 hessian) { return double(hessian < 1 ? 1 : hessian) + s.l2; };
  const double a = penalised(left[HESSIAN]), b = penalised(whole[HESSIAN] - left[HESSIAN]);
  double squares = 0, gap = 0;
  for (int c = GRADIENT; c < s.channels; ++c) {
    gap = double(left[c]) / a - double(whole[c] - left[c]) / b;
    squares += gap * gap;
  }
  const double gain = squares * (a * b / (a + b)), sum = double(whole[GRADIENT]);
  if (s.n_classes) return gain;
  // Each row's gradient was rounded by up to a half, which must not pass for a difference.
  if (!(fabs(gap) > double(left[COUNT]) / a + double(whole[COUNT] - left[COUNT]) / b)) return -1;
  return gain - sum * sum * (s.l2 / ((a + b) * (a + b - s.l2)));
}

// One warp writes a split's rule, and its mask in the group's bytes.
DEVICE void describe(Split& split, int at, const Feature& feature, const u32* mask) {
  const int lane = threadIdx.x % WARP;
  u32 bits = 0;
  for (int s = 0; s < SPAN; ++s) {
    const u32 bin = lane * SPAN + s - feature.first_byte;
    const bool own = feature.default_bin < 0 || bin < u32(feature.n_bins);
    bits |= goes_right(mask, own ? bin : feature.default_bin) << s;
  }
  reinterpret_cast<unsigned char*>(split.goes_right)[lane] = bits;
  if (lane) return;
  const int missing_right = goes_right(mask, 0);
  int threshold = BINS - 1 + missing_right;
  for (int w = 0; w < MASK_WORDS; ++w) threshold -= __popc(mask[w]);
  split.feature = at, split.group = feature.group;
  split.rule = feature.categorical ? CATEGORY_RULE : 2 * threshold + missing_right;
}

// With several `parts` every feature must be searched. `first_cells` is the size of group 0.
KERNEL find_splits(const i64* __restrict__ settings, i64* status, const i64* __restrict__ jobs,
                   const i64* __restrict__ exchange, const i64* __restrict__ kept,
                   const i64* __restrict__ nodes, const i64* __restrict__ states,
                   const i32* __restrict__ feature_words, i32 first_cells, i32 parts,
                   i64* candidates, const i64* __restrict__ constraints) {
  Shared& shared = shared_memory<Shared>();
  const Settings& s = *as<Settings>(settings);
  const Feature* features = reinterpret_cast<const Feature*>(feature_words);
  Status& now = *as<Status>(status);
  if (blockIdx.x == 0 && threadIdx.x == 0) now.spent_words = now.words;
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const int channels = int(s.channels), width = int(s.n_features), span = ceil_div(width, parts);
  for (i64 work = blockIdx.x; work < now.n_jobs * parts; work += gridDim.x) {
    const Job job = as<Job>(jobs)[work / parts];
    i64* words = candidates + work * (CANDIDATE_WORDS + 2 * channels);
    i64 *left = words + CANDIDATE_WORDS, *root_sums = left + channels;
    const i64* whole =
        job.node ? nodes + job.node * (SPLIT_WORDS + channels) + SPLIT_WORDS : root_sums;
    const Histogram histogram = {(job.derived ? kept : exchange) + job.offset,
                                 job.entries * s.ranks,
                                 whole,
                                 int(s.entry_words),
                                 int(s.n_cells),
                                 int(s.n_classes),
                                 channels};
    const auto sum_channels = [&](const Feature& feature, u32 chosen, i64* sums) {
      for (int c = warp; c < channels; c += WARPS) {
        const bool absent = sums == left && c >= GRADIENT && s.n_classes && !whole[c];
        const Column column = {histogram, shared.rooms[warp], feature, lane, false};
        const i64 sum = absent ? 0 : column.sum(c, chosen);
        if (lane == 0) sums[c] = sum;
      }
    };
    if (job.node == 0) sum_channels({0, first_cells, false, 0, 0, NONE, 0, 0}, ~0u, root_sums);
    __syncthreads();

    const u64 key = as<NodeState>(states)[job.node].key;
    const Path* path = GENERAL && constraints ? &as<NodeState>(states)[job.node].path : nullptr;
    const auto feature_at = [&](int turn) { return s.shuffle ? shuffled(turn, width, key) : turn; };
    unsigned char* mask = reinterpret_cast<unsigned char*>(shared.mask);
    const int first = int(work % parts) * span, end = lesser(first + span, width);
    double best = NO_SPLIT;
    int best_turn = NONE;
    for (int top = first, tried = 0; top < end && tried < s.max_features; top += WARPS) {
      Column column = {histogram, shared.rooms[warp], {}, lane, false};
      Choice choice = {CONSTANT, 0, 0, 0};
      if (top + warp < end) {
        const int at = feature_at(top + warp);
        column.feature = features[at];
        choice = search(column, s, path, path ? as<Constraint>(constraints) + at : nullptr);
      }
      if (lane == 0) shared.scores[warp] = choice.score;
      __syncthreads();
      for (int w = 0; w < WARPS && tried < s.max_features; ++w) {
        tried += shared.scores[w] != CONSTANT;
        if (shared.scores[w] > best) best = shared.scores[w], best_turn = top + w;
      }
      if (best_turn == top + warp) mask[lane] = mask_bits(column, choice, whole[HESSIAN]);
      __syncthreads();
    }

    Candidate& candidate = *as<Candidate>(words);
    if (threadIdx.x == 0) candidate.score = best;
    if (best_turn == NONE) continue;
    const int at = feature_at(best_turn);
    sum_channels(features[at], ~u32(mask[lane]), left);
    if (warp == WARPS - 1) describe(candidate.split, at, features[at], shared.mask);
    __syncthreads();
    if (threadIdx.x == 0) {
      const double gain = GENERAL && s.entropy ? best : gain_of(left, whole, s);
      candidate.split.gain = path ? gain - clip_nodes(s, *path, left, whole).cost : gain;
    }
  }
}
