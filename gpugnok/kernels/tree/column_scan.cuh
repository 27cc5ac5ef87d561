// One warp's view of one column of a node's histogram, full or sparse.
//
// The warp takes a channel at a time, so any number of classes fits. A lane has SPAN neighbouring
// places. A bin's place is its number, until `order_by` ranks the bins.
#pragma once

#include "tree/trees.cuh"

constexpr int SPAN = BINS / WARP;

struct Histogram {
  const i64* data;
  // Zero for a full histogram.
  i64 entries;
  int entry_cells, used_bins, classes, channels;
};

struct WarpRoom {
  // A spare cell after each lane's keeps the lanes in different banks.
  u64 cells[BINS + WARP];
  double keys[BINS];
  u32 places[BINS];
};

struct Column {
  const Histogram& histogram;
  WarpRoom& room;
  int column, lane;
  bool ordered;

  DEVICE u64* cell_of(int bin) const {
    const int place = ordered ? room.places[bin] : bin;
    return room.cells + place + place / SPAN;
  }

  DEVICE void load(int channel, i64 (&values)[SPAN]) const {
    const Histogram& h = histogram;
    UNROLL
    for (int s = 0; s < SPAN; ++s) room.cells[lane * (SPAN + 1) + s] = 0;
    __syncwarp();
    UNROLL_BY(1)
    for (i64 e = lane; e < h.entries; e += WARP) {
      const i64* entry = h.data + e * h.entry_cells;
      const i64 hessian = entry[1] >> COUNT_BITS;
      const i64 value = channel == COUNT     ? entry[1] & 1
                        : channel == HESSIAN ? hessian
                        : h.classes          ? hessian * (entry[0] == channel - GRADIENTS)
                                             : entry[0];
      if (value)
        atomicAdd(cell_of(reinterpret_cast<const unsigned char*>(entry + 2)[column]), u64(value));
    }
    for (int bin = lane; !h.entries && bin < h.used_bins; bin += WARP) {
      *cell_of(bin) = h.data[(i64(column) * h.used_bins + bin) * h.channels + channel];
    }
    __syncwarp();
    UNROLL
    for (int s = 0; s < SPAN; ++s) values[s] = room.cells[lane * (SPAN + 1) + s];
  }

  // Each place's sum with all before it. Gives the first place's value.
  DEVICE i64 accumulate(i64 (&values)[SPAN]) const {
    UNROLL
    for (int s = 1; s < SPAN; ++s) values[s] += values[s - 1];
    i64 through = values[SPAN - 1];
    UNROLL
    for (int step = 1; step < WARP; step *= 2) {
      const i64 other = __shfl_sync(ALL_LANES, through, (lane + WARP - step) % WARP);
      through += lane >= step ? other : 0;
    }
    const i64 before = through - values[SPAN - 1];
    UNROLL
    for (int s = 0; s < SPAN; ++s) values[s] += before;
    return __shfl_sync(ALL_LANES, values[0], 0);
  }

  // The channel's sum over those of this lane's places whose bits are set.
  DEVICE i64 sum(int channel, u32 chosen) const {
    i64 values[SPAN], own = 0;
    load(channel, values);
    UNROLL
    for (int s = 0; s < SPAN; ++s) own += chosen >> s & 1 ? values[s] : 0;
    return warp_sum(own);
  }

  // Rank the bins by their keys, and equal ones by number.
  DEVICE void order_by(const double (&keys)[SPAN]) {
    UNROLL
    for (int s = 0; s < SPAN; ++s) room.keys[lane * SPAN + s] = keys[s];
    __syncwarp();
    for (int bin = lane; bin < BINS; bin += WARP) {
      int rank = bin;
      if (bin < histogram.used_bins) {
        const double key = room.keys[bin];
        rank = 0;
        for (int other = 0; other < histogram.used_bins; ++other) {
          rank += room.keys[other] < key || (room.keys[other] == key && other < bin);
        }
      }
      room.places[bin] = rank;
    }
    __syncwarp();
    ordered = true;
  }
};
