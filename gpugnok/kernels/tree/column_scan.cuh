// One warp's view of one feature of a node's histogram, or of its entries.
//
// The warp takes a channel at a time, so any number of classes fits. A lane has SPAN neighbouring
// places. A bin's place is its number, until `order_by` ranks the bins.
#pragma once

#include "tree/trees.cuh"

constexpr int SPAN = BINS / WARP;

struct Histogram {
  const i64* data;
  // The rows for which there is room, or zero for a full histogram.
  i64 entries;
  // The node's sums.
  const i64* whole;
  int entry_words, n_cells, classes, channels;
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
  Feature feature;
  int lane;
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
      const i64* entry = h.data + e * h.entry_words;
      const i64 hessian = hessian_of(entry[0]), gradient = gradient_of(entry[0]);
      const i64 value = channel == COUNT     ? entry[0] != 0
                        : channel == HESSIAN ? hessian
                        : h.classes          ? hessian * (gradient == channel - GRADIENT)
                                             : gradient;
      if (!value) continue;
      const u32 bin =
          reinterpret_cast<const unsigned char*>(entry + 1)[feature.group] - feature.first_byte;
      atomicAdd(cell_of(bin < u32(feature.n_bins) ? bin : feature.default_bin), u64(value));
    }
    if (!h.entries) {
      i64 found[SPAN], others = 0;
      UNROLL
      for (int s = 0; s < SPAN; ++s) {
        const int bin = s * WARP + lane;
        const bool stored = bin < feature.n_bins && bin != feature.default_bin;
        found[s] = stored ? h.data[i64(channel) * h.n_cells + feature.first_cell + bin] : 0;
      }
      UNROLL
      for (int s = 0; s < SPAN; ++s) {
        if (found[s]) *cell_of(s * WARP + lane) = found[s];
        others += found[s];
      }
      if (feature.default_bin >= 0) {
        others = warp_sum(others);
        if (lane == 0) *cell_of(feature.default_bin) = h.whole[channel] - others;
      }
    }
    __syncwarp();
    UNROLL
    for (int s = 0; s < SPAN; ++s) values[s] = room.cells[lane * (SPAN + 1) + s];
  }

  // Each place's sum with all before it. Gives the first place's value.
  DEVICE i64 accumulate(i64 (&values)[SPAN]) const {
    UNROLL
    for (int s = 1; s < SPAN; ++s) values[s] += values[s - 1];
    const i64 before = warp_prefix_sum(values[SPAN - 1]) - values[SPAN - 1];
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
      if (bin < feature.n_bins) {
        const double key = room.keys[bin];
        rank = 0;
        for (int other = 0; other < feature.n_bins; ++other) {
          rank += room.keys[other] < key || (room.keys[other] == key && other < bin);
        }
      }
      room.places[bin] = rank;
    }
    __syncwarp();
    ordered = true;
  }
};
