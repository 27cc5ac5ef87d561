// The best split of each node. gpugnok/ops/tree/splits.py gives the score and the rules.
//
// Block:  one node. Its warps take the next few columns, until enough have been searched.
// Warp:   one column, as column_scan.cuh describes.
// Thread: the splits after each of its places, with missing values left and right.
// Moves:  no rows; the node's histogram in, and one split out.
#include "common/hashing.cuh"
#include "tree/column_scan.cuh"

constexpr int WARPS = THREADS / WARP;

struct Shared {
  WarpRoom rooms[WARPS];
  double scores[WARPS];
};

// The scores of a column that is constant in the node, and of one with no allowed split.
constexpr double CONSTANT = -2, NO_SPLIT = -1;

struct Limits {
  i64 min_rows;
  double min_hessian, penalty;
};

struct Choice {
  double score;
  // The last place on the left, plus BINS if missing values go right.
  int candidate;
  i64 left_hessian;
  // A bit for each of the lane's places that has rows.
  u32 occupied;
};

// A permutation of the columns: scramble a few bits, again until they name one.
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

DEVICE void order_categories(Column& column, const i64* whole, u32 occupied) {
  int heaviest = GRADIENTS;
  for (int c = GRADIENTS + 1; c < column.histogram.channels; ++c) {
    if (whole[c] > whole[heaviest]) heaviest = c;
  }
  const double centre = double(whole[heaviest]) / double(whole[HESSIAN]);
  const double prior = SMOOTHING_ROWS * double(whole[HESSIAN]) / double(whole[COUNT]);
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

DEVICE Choice search(Column& column, bool categorical, const i64* whole, Limits limits) {
  i64 values[SPAN], hessians[SPAN];
  column.load(COUNT, values);
  Choice best = {NO_SPLIT, 0, 0, filled(values)};
  if (warp_sum(__popc(best.occupied)) < 2) return {CONSTANT, 0, 0, 0};
  if (categorical) {
    order_categories(column, whole, best.occupied);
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
    allowed |= u32(ends >> k % SPAN & (lesser(rows, whole[COUNT] - rows) >= limits.min_rows)) << k;
  }
  column.load(HESSIAN, hessians);
  const i64 missing_hessian = column.accumulate(hessians), all_hessian = whole[HESSIAN];

  UNROLL_BY(1)
  for (int side = 0; side < sides; ++side) {
    double squares[SPAN] = {};
    UNROLL_BY(1)
    for (int c = GRADIENTS; c < column.histogram.channels; ++c) {
      const i64 all = whole[c];
      if (column.histogram.classes && !all) continue;
      column.load(c, values);
      const i64 missing = column.accumulate(values);
      UNROLL
      for (int s = 0; s < SPAN; ++s) {
        const i64 hessian = hessians[s] - side * missing_hessian,
                  value = values[s] - side * missing;
        const double a = double(hessian) + limits.penalty;
        const double b = double(all_hessian - hessian) + limits.penalty;
        const double gap = double(value) * b - double(all - value) * a;
        squares[s] += gap * gap;
      }
    }
    UNROLL
    for (int s = 0; s < SPAN; ++s) {
      const i64 hessian = hessians[s] - side * missing_hessian;
      const double left = double(hessian), right = double(all_hessian - hessian);
      if (!(allowed >> (side * SPAN + s) & 1) || fmin(left, right) < limits.min_hessian) continue;
      const double score = squares[s] / ((left + limits.penalty) * (right + limits.penalty));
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

KERNEL find_splits(const i64* __restrict__ built, i64 built_cells, const i64* __restrict__ derived,
                   const i64* __restrict__ jobs, i64 job_count, i32 width, i32 used_bins,
                   i32 classes, const bool* __restrict__ categorical, i64 min_rows,
                   double min_hessian, double penalty, i32 features, i32 shuffle, u64 key,
                   i64* results) {
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const int channels = GRADIENTS + (classes ? classes : 1),
            entry_cells = 2 + ceil_div(width, WORD_BINS);
  for (i64 job = blockIdx.x; job < job_count; job += gridDim.x) {
    const i64 start = jobs[3 * job + 1];
    const i64* data = start < built_cells ? built + start : derived + (start - built_cells);
    const Histogram histogram = {data,      jobs[3 * job + 2], entry_cells,
                                 used_bins, classes,           channels};
    i64* result = results + job * (SUMS_OFFSET + 2 * channels);
    i64* whole = result + SUMS_OFFSET + channels;
    unsigned char* mask = reinterpret_cast<unsigned char*>(result + MASK_CELL);
    const auto sum_channels = [&](int j, u32 chosen, i64* sums) {
      for (int c = warp; c < channels; c += WARPS) {
        const i64 sum = Column{histogram, shared.rooms[warp], j, lane, false}.sum(c, chosen);
        if (lane == 0) sums[c] = sum;
      }
    };
    sum_channels(0, ~0u, whole);
    __syncthreads();

    const u64 node_key = mix(key, jobs[3 * job]);
    const auto column_at = [&](int turn) {
      return shuffle ? shuffled(turn, width, node_key) : turn;
    };
    double best = NO_SPLIT;
    int best_turn = -1;
    for (int top = 0, tried = 0; top < width && tried < features; top += WARPS) {
      Column column = {histogram, shared.rooms[warp], 0, lane, false};
      Choice choice = {CONSTANT, 0, 0, 0};
      if (top + warp < width) {
        column.column = column_at(top + warp);
        choice =
            search(column, categorical[column.column], whole, {min_rows, min_hessian, penalty});
      }
      if (lane == 0) shared.scores[warp] = choice.score;
      __syncthreads();
      for (int w = 0; w < WARPS && tried < features; ++w) {
        tried += shared.scores[w] != CONSTANT;
        if (shared.scores[w] > best) best = shared.scores[w], best_turn = top + w;
      }
      if (best_turn == top + warp) mask[lane] = mask_bits(column, choice, whole[HESSIAN]);
      __syncthreads();
    }
    if (best_turn >= 0) {
      const int j = column_at(best_turn);
      sum_channels(j, ~u32(mask[lane]), result + SUMS_OFFSET);
      if (threadIdx.x == 0) result[0] = j + 1;
    }
  }
}
