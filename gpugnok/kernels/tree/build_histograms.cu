// Histograms of the listed rows' gradient pairs, or of their classes' weights, in shared memory.
//
// Block:  an equal share of all the lists end to end, for 32 groups and as many classes as fit. It
//         empties its shared memory where a list ends. Neighbouring blocks take the same rows'
//         other groups, so that the rows come from memory once.
// Thread: 8 groups of one row at a time. Each of the 32 groups has a bank, and the lanes that
//         share 8 groups visit them in different orders, so atomics never conflict, whatever the
//         bins. Fewer than 17 groups are held several times over.
// Moves:  a row's number, pair and bins.
//
// A cell takes two 32-bit atomics, or one for classes. One word has the hessians above a count of
// COUNT_BITS bits; the other has the low half of the gradients. An atomic returns the word as it
// was, which shows whether the addition carried, and a carry goes straight to global memory.
#include "tree/growth.cuh"

constexpr int BATCH = 4, COUNT_BITS = 32 - HESSIAN_BITS, PLANE = BINS * WARP;
constexpr u32 MOST_COUNT = (1u << COUNT_BITS) - 1;
// Sums of gradients start here, as they would otherwise carry each time that they crossed zero.
constexpr u32 MIDDLE = 1u << 31;
// A smaller share would cost more to empty than to fill.
constexpr i64 LEAST_ROWS = 4096;

struct alignas(16) Quad {
  u32 at[4];
};

// [plane][bin][bank]. A plane is one class's words, or else the hessians' and then the gradients'.
struct Shared {
  alignas(16) u32 words[2 * PLANE];
};

// Where a thread block's sums go.
struct Output {
  u64* histogram;
  const i32* group_cells;
  int n_cells, n_groups, first_group, groups_held;

  DEVICE void add(int bank, int bin, int row_class, u64 count, u64 hessian, u64 gradient) const {
    const int group = first_group + (bank & (groups_held - 1));
    if (group >= n_groups) return;
    u64* cell = histogram + group_cells[group] + bin;
    if (CLASSES) gradient = hessian;
    if (count) atomicAdd(cell + i64(COUNT) * n_cells, count);
    if (hessian) atomicAdd(cell + i64(HESSIAN) * n_cells, hessian);
    if (gradient) atomicAdd(cell + i64(GRADIENT + row_class) * n_cells, gradient);
  }
};

DEVICE void add_row(u32* plane, const Output& out, i64 pair, u64 bytes) {
  const int lane = threadIdx.x % WARP, order = lane / 4, own_bank = lane % 4 * WORD_BINS + order;
  const u32 low = u32(bytes), high = u32(bytes >> 32);
  const u32 bins[2] = {__byte_perm(low, high, 0x3210 ^ order * 0x1111),
                       __byte_perm(low, high, 0x7654 ^ order * 0x1111)};
  const u32 counted = hessian_of(pair) << COUNT_BITS | 1;
  const i64 gradient = gradient_of(pair);
  UNROLL
  for (int half = 0; half < 2; ++half) {
    u32 before[4], gradients_before[4];
    UNROLL
    for (int t = 0; t < 4; ++t) {
      u32* word = plane + (bins[half] >> 8 * t & 255) * WARP + (own_bank ^ (4 * half + t));
      before[t] = atomicAdd(word, counted);
      gradients_before[t] = CLASSES ? 0 : atomicAdd(word + PLANE, u32(gradient));
    }
    UNROLL
    for (int t = 0; t < 4; ++t) {
      const bool count_carry = (before[t] & MOST_COUNT) == MOST_COUNT;
      const bool hessian_carry = before[t] > ~counted;
      const i32 gradient_carry = CLASSES ? 0 : i32((gradient + gradients_before[t]) >> 32);
      if (count_carry | hessian_carry | (gradient_carry != 0)) {
        // The count's carry went into the hessians, so it is taken from them again.
        out.add(own_bank ^ (4 * half + t), bins[half] >> 8 * t & 255, CLASSES ? int(gradient) : 0,
                u64(count_carry) << COUNT_BITS, (u64(hessian_carry) << HESSIAN_BITS) - count_carry,
                u64(i64(gradient_carry)) << 32);
      }
    }
  }
}

// With no `order`, all the rows are the root's.
KERNEL build_histograms(const i64* __restrict__ settings, const i64* __restrict__ seed,
                        const u64* __restrict__ thresholds, const i64* __restrict__ status,
                        const unsigned char* __restrict__ bins, const i64* __restrict__ pairs,
                        i64 n, i64 first_row, const i32* __restrict__ group_cells, i32 used_bins,
                        const i64* __restrict__ built, const u32* __restrict__ starts,
                        const u32* __restrict__ order, i64* exchange) {
  Shared& shared = shared_memory<Shared>();
  const Settings& s = *as<Settings>(settings);
  const int n_built = int(as<Status>(status)->n_built), n_classes = int(s.n_classes);
  if (!n_built) return;
  const int words = ceil_div(int(s.n_groups), WORD_BINS), lanes_a_row = words > 2 ? 4 : words;
  const int planes = CLASSES ? lesser(2 * BINS / used_bins, n_classes) : 1;
  const int tiles = ceil_div(words, 4),
            slices = tiles * (CLASSES ? ceil_div(n_classes, planes) : 1);
  const i64 total = order ? starts[n_built] : n;
  const int shares = int(
      lesser<i64>(gridDim.x > u32(slices) ? gridDim.x / slices : 1, total / LEAST_ROWS + n_built));
  const int quads = planes * used_bins * WARP / 4, rows_at_once = THREADS / lanes_a_row;
  const Draws draws = {thresholds, int(s.n_thresholds), as<Seed>(seed)->row_key};
  const u32 n_outputs = u32(s.n_outputs);
  pairs += as<Seed>(seed)->output;

  if (blockIdx.x >= u32(shares * slices)) return;
  Quad* counted = reinterpret_cast<Quad*>(shared.words);
  Quad* gradients = counted + PLANE / 4;
  constexpr Quad NO_GRADIENTS = {{MIDDLE, MIDDLE, MIDDLE, MIDDLE}};
  for (int i = threadIdx.x; i < quads; i += THREADS) {
    counted[i] = {};
    if (!CLASSES) gradients[i] = NO_GRADIENTS;
  }

  for (int work = blockIdx.x; work < shares * slices; work += gridDim.x) {
    const int tile = work % slices % tiles, first_class = work % slices / tiles * planes;
    const int word = tile * 4 + (threadIdx.x & (lanes_a_row - 1));
    u32 begin = u32(total * (work / slices) / shares);
    const u32 end = u32(total * (work / slices + 1) / shares);
    int list = 0;
    for (int after = n_built; order && after - list > 1;) {
      const int middle = (list + after) / 2;
      if (starts[middle] <= begin)
        list = middle;
      else
        after = middle;
    }
    for (; begin < end; ++list) {
      const u32 count = (order ? lesser(starts[list + 1], end) : end) - begin;
      if (!count) continue;
      const Output out = {as<u64>(exchange) + as<Built>(built)[list].offset,
                          group_cells,
                          int(s.n_cells),
                          int(s.n_groups),
                          tile * WARP,
                          lanes_a_row * WORD_BINS};
      __syncthreads();
      for (u32 top = threadIdx.x / lanes_a_row; word < words && top < count;
           top += BATCH * rows_at_once) {
        u32 row[BATCH];
        i64 pair[BATCH];
        u64 bytes[BATCH];
        UNROLL
        for (int k = 0; k < BATCH; ++k) {
          const u32 at = begin + lesser(top + k * rows_at_once, count - 1);
          row[k] = order ? order[at] : at;
        }
        UNROLL
        for (int k = 0; k < BATCH; ++k) {
          pair[k] = pairs[u64(row[k]) * n_outputs];
          bytes[k] = reinterpret_cast<const u64*>(bins)[u64(row[k]) * u32(words) + word];
        }
        UNROLL
        for (int k = 0; k < BATCH; ++k) {
          const i64 drawn = draws.drawn_pair(pair[k], first_row + row[k], CLASSES);
          const u32 plane = CLASSES ? u32(gradient_of(drawn)) - first_class : 0;
          if (drawn && top + k * rows_at_once < count && plane < u32(planes)) {
            add_row(shared.words + plane * used_bins * WARP, out, drawn, bytes[k]);
          }
        }
      }
      __syncthreads();

      // A warp empties four bins at a time, which for each group share a sector of the histogram.
      for (int i = threadIdx.x; i < quads; i += THREADS) {
        const Quad own = counted[i], sums = CLASSES ? NO_GRADIENTS : gradients[i];
        counted[i] = {};
        if (!CLASSES) gradients[i] = NO_GRADIENTS;
        const int line = i / (WARP / 4), plane = CLASSES ? line / used_bins : 0;
        UNROLL
        for (int j = 0; j < 4; ++j) {
          if (!own.at[j] && sums.at[j] == MIDDLE) continue;
          out.add(i % (WARP / 4) * 4 + j, line - plane * used_bins, first_class + plane,
                  own.at[j] & MOST_COUNT, own.at[j] >> COUNT_BITS, u64(sums.at[j]) - MIDDLE);
        }
      }
      begin += count;
    }
  }
}
