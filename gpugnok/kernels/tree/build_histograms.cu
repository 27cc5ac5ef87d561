// Histograms of the listed rows' gradient pairs, or of their classes' weights, in shared memory.
//
// Block:  an equal share of all the lists end to end, for GROUPS groups and as many classes as fit.
//         It empties its shared memory where a list ends. Neighbouring blocks take the same rows'
//         other groups, so that the rows come from memory once.
// Thread: 8 groups of one row at a time. A bin has a bank for each group and each of a pair's two
//         words. Every lane visits its 16 in an order of its own, so atomics never conflict,
//         whatever the bins. For classes the two words are two classes', and two lanes may meet.
// Moves:  a row's number, pair and bins.
//
// A cell takes two 32-bit atomics, or one for classes. One word has the hessians above a count of
// COUNT_BITS bits, and the other the low half of the gradients. An atomic returns the word as it
// was, which shows whether the addition carried. Only then is a further word added to.
#include "tree/growth.cuh"

constexpr int GROUPS = WARP / 2, COUNT_BITS = 32 - HESSIAN_BITS;
constexpr u32 MOST_COUNT = (1u << COUNT_BITS) - 1;
// A word of carries has the hessians' above the count's. So many rows cannot overflow either.
constexpr int COUNT_CARRY_BITS = 12;
constexpr u32 MOST_ROWS = 1 << 19;
// Sums of gradients start here, as they would otherwise carry each time that they crossed zero.
constexpr u32 MIDDLE = 1u << 31;
// A smaller share would cost more to empty than to fill.
constexpr u32 LEAST_ROWS = 4096;

struct alignas(16) Quad {
  u32 at[4];
};

// [line][word][group]. There is a line for each bin, and for each two classes.
struct Shared {
  alignas(16) u32 words[BINS * WARP];
  alignas(16) u32 carries[BINS * WARP];
};

DEVICE u32 add(u32* words, u32 offset, u32 value) {
  return atomicAdd(reinterpret_cast<u32*>(reinterpret_cast<unsigned char*>(words) + offset), value);
}

// For classes, `first_line` and `word` are those of the row's class.
DEVICE void add_row(Shared& shared, u32 first_line, u32 word, i64 pair, u64 bytes) {
  const u32 lane = threadIdx.x % WARP, order = lane / 2 % WORD_BINS;
  const u32 low = u32(bytes), high = u32(bytes >> 32);
  const u32 bins[2] = {__byte_perm(low, high, 0x3210 ^ order * 0x1111),
                       __byte_perm(low, high, 0x7654 ^ order * 0x1111)};
  const u32 counted = hessian_of(pair) << COUNT_BITS | 1;
  const i64 gradient = gradient_of(pair);
  const bool swapped = !CLASSES && lane >= GROUPS;
  // Offsets are in bytes, so that each is one logical operation away from its bin.
  const u32 own = 4 * ((CLASSES ? word : swapped) * GROUPS + lane % 2 * WORD_BINS + order);
  u32 *words = shared.words + first_line * WARP, *carries = shared.carries + first_line * WARP;
  UNROLL
  for (int half = 0; half < 2; ++half) {
    u32 offset[4], first[4], second[4];
    UNROLL
    for (int t = 0; t < 4; ++t) {
      offset[t] = (bins[half] >> 8 * t & 255) * 4 * WARP | (own ^ 4 * (4 * half + t));
      first[t] = add(words, offset[t], swapped ? u32(gradient) : counted);
      second[t] =
          CLASSES ? 0 : add(words, offset[t] ^ 4 * GROUPS, swapped ? counted : u32(gradient));
    }
    UNROLL
    for (int t = 0; t < 4; ++t) {
      const u32 before = swapped ? second[t] : first[t];
      const bool count_carry = !(~before & MOST_COUNT), hessian_carry = before > ~counted;
      if (count_carry | hessian_carry) {
        add(carries, CLASSES ? offset[t] : offset[t] & ~(4 * GROUPS),
            u32(hessian_carry) << COUNT_CARRY_BITS | count_carry);
      }
      const u32 carry = CLASSES ? 0 : u32((gradient + (swapped ? first[t] : second[t])) >> 32);
      if (carry) add(carries, offset[t] | 4 * GROUPS, carry);
    }
  }
}

// With no `order`, all the rows are the root's.
KERNEL build_histograms(const i64* __restrict__ settings, const i64* __restrict__ seed,
                        const u64* __restrict__ thresholds, const i64* __restrict__ status,
                        const unsigned char* __restrict__ bins, const i64* __restrict__ pairs,
                        u32 n, i64 first_row, i32 words, i32 n_outputs, i32 n_thresholds,
                        const i32* __restrict__ group_cells, i32 used_bins,
                        const i64* __restrict__ built, const u32* __restrict__ starts,
                        const u32* __restrict__ order, i64* exchange) {
  Shared& shared = shared_memory<Shared>();
  const Settings& s = *as<Settings>(settings);
  const u32 n_built = u32(as<Status>(status)->n_built);
  if (!n_built) return;
  // A lone word of bins is held twice over.
  const int lanes_a_row = lesser(words, 2), rows_at_once = words > 1 ? THREADS / 2 : THREADS;
  const int class_pairs = CLASSES ? ceil_div(int(s.n_classes), 2) : 1;
  const int pairs_held = CLASSES ? lesser(BINS / used_bins, class_pairs) : 1;
  const u32 tiles = ceil_div(words, 2), slices = tiles * ceil_div(class_pairs, pairs_held);
  const u32 total = order ? starts[n_built] : n;
  const u32 shares =
      lesser(gridDim.x > slices ? gridDim.x / slices : 1, total / LEAST_ROWS + n_built);
  if (blockIdx.x >= shares * slices) return;

  // A thread empties four neighbouring groups' words of one kind.
  const int quads = pairs_held * used_bins * WARP / 4, own_word = threadIdx.x % 8 / 4;
  const u32 empty = !CLASSES && own_word ? MIDDLE : 0;
  Quad *quad_words = reinterpret_cast<Quad*>(shared.words),
       *quad_carries = reinterpret_cast<Quad*>(shared.carries);
  for (int i = threadIdx.x; i < quads; i += THREADS) {
    quad_words[i] = {{empty, empty, empty, empty}}, quad_carries[i] = {};
  }

  for (u32 work = blockIdx.x; work < shares * slices; work += gridDim.x) {
    const int tile = work % slices % tiles, first_class = work % slices / tiles * pairs_held * 2;
    const u32 share = total / shares + 1, skipped = work / slices * share;
    u32 begin = lesser(skipped, total), list = 0;
    const u32 end = begin + lesser(share, total - begin);
    for (u32 after = n_built; order && after - list > 1;) {
      const u32 middle = (list + after) / 2;
      if (starts[middle] <= begin)
        list = middle;
      else
        after = middle;
    }
    while (begin < end) {
      while (order && starts[list + 1] <= begin) ++list;
      const u32 count = lesser((order ? lesser(starts[list + 1], end) : end) - begin, MOST_ROWS);
      const int word = tile * 2 + (threadIdx.x & (lanes_a_row - 1));
      const Draws draws = {thresholds, n_thresholds, as<Seed>(seed)->row_key};
      const i64* own_pairs = pairs + as<Seed>(seed)->output;
      __syncthreads();
      for (u32 top = threadIdx.x >> (words > 1); word < words && top < count;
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
          pair[k] = own_pairs[u64(row[k]) * u32(n_outputs)];
          bytes[k] = reinterpret_cast<const u64*>(bins)[u64(row[k]) * u32(words) + word];
        }
        UNROLL
        for (int k = 0; k < BATCH; ++k) {
          const i64 drawn = draws.drawn_pair(pair[k], first_row + row[k], CLASSES);
          const u32 place = CLASSES ? u32(gradient_of(drawn)) - first_class : 0;
          if (drawn && top + k * rows_at_once < count && place < 2u * pairs_held) {
            add_row(shared, place / 2 * used_bins, place % 2, drawn, bytes[k]);
          }
        }
      }
      __syncthreads();

      // A warp takes four bins at a time, which for each group share a sector of the histogram.
      UNROLL_BY(1)
      for (int i = threadIdx.x; i < quads; i += THREADS) {
        const Quad sums = quad_words[i], carries = quad_carries[i];
        quad_words[i] = {{empty, empty, empty, empty}}, quad_carries[i] = {};
        const int held = CLASSES ? i / 8 / used_bins : 0, bin = i / 8 - held * used_bins;
        u64* histogram = as<u64>(exchange) + as<Built>(built)[list].offset + bin;
        UNROLL
        for (int j = 0; j < 4; ++j) {
          const int group = tile * GROUPS + ((i % 4 * 4 + j) & (lanes_a_row * WORD_BINS - 1));
          const u64 sum = sums.at[j], carry = carries.at[j];
          if ((sum == empty && !carry) || group >= s.n_groups) continue;
          u64* cell = histogram + group_cells[group];
          if (empty) {
            atomicAdd(cell + GRADIENT * s.n_cells, (carry << 32 | sum) - MIDDLE);
            continue;
          }
          // The count's carries went into the hessians, so they are taken from them again.
          const u64 wraps = carry % (1 << COUNT_CARRY_BITS);
          const u64 hessian =
              (carry >> COUNT_CARRY_BITS << HESSIAN_BITS) + (sum >> COUNT_BITS) - wraps;
          atomicAdd(cell + COUNT * s.n_cells, wraps << COUNT_BITS | (sum & MOST_COUNT));
          atomicAdd(cell + HESSIAN * s.n_cells, hessian);
          if (CLASSES)
            atomicAdd(cell + (GRADIENT + first_class + 2 * held + own_word) * s.n_cells, hessian);
        }
      }
      begin += count;
    }
  }
}
