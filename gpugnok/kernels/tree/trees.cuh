// What the trees' kernels share. gpugnok/ops/tree/growth.py describes the formats.
#pragma once

#include "common/hashing.cuh"

constexpr int BINS = 256, MASK_WORDS = BINS / 32, WORD_BINS = 8;
constexpr int COUNT = 0, HESSIAN = 1, GRADIENT = 2;
constexpr int CATEGORY_RULE = -1;

struct Feature {
  i32 column, n_bins, categorical, group, first_byte, default_bin, first_cell, unused;
};

// A node's record is this, and then its sums.
struct Split {
  i32 left_child, feature, group, rule;
  double gain;
  u32 goes_right[MASK_WORDS];
};
constexpr int SPLIT_WORDS = sizeof(Split) / 8;

DEVICE const Split& split_of(const i64* nodes, i64 node, int channels) {
  return *reinterpret_cast<const Split*>(nodes + node * (SPLIT_WORDS + channels));
}

DEVICE int goes_right(const u32* mask, int bin) { return mask[bin / 32] >> bin % 32 & 1; }

// A split in 8 bytes, so that the splits which a warp's rows need share a few cache lines.
struct alignas(8) Move {
  // With this in place of a threshold rule, the split's mask decides.
  static constexpr u32 RULES = 2 * BINS, BY_MASK = RULES - 1;

  u32 left_child, packed;

  DEVICE u32 group() const { return packed / RULES; }

  DEVICE u32 child(int byte, const Split& split) const {
    const int rule = packed % RULES;
    if (rule == BY_MASK) return left_child + goes_right(split.goes_right, byte);
    return left_child + (byte ? byte > rule / 2 : rule % 2);
  }
};

DEVICE Move move_by_mask(const Split& split) {
  return {u32(split.left_child), split.group * Move::RULES + Move::BY_MASK};
}

// The rule serves if it gives the mask, which it does not for a category or in a bundle.
DEVICE Move move_of(const Split& split) {
  bool same = split.rule >= 0;
  for (int w = 0; w < MASK_WORDS; ++w) {
    const int left = split.rule / 2 + 1 - 32 * w;
    const u32 bits = left <= 0 ? ~0u : left < 32 ? ~0u << left : 0;
    same &= split.goes_right[w] == (w ? bits : bits | (split.rule & 1));
  }
  if (!same) return move_by_mask(split);
  return {u32(split.left_child), split.group * Move::RULES + split.rule};
}

// One block of rows in the column-major copy of the bins.
struct Tile {
  const unsigned char* bytes;
  int rows;

  DEVICE Tile(const unsigned char* tiles, i64 top, i64 n, i64 n_groups)
      : bytes(tiles + top * n_groups), rows(int(lesser<i64>(n - top, BLOCK_ROWS))) {}

  DEVICE int byte(u32 group, int row) const { return bytes[i64(group) * rows + row]; }
};

DEVICE u32 hessian_of(i64 pair) { return u32(pair) & ((1u << HESSIAN_BITS) - 1); }
DEVICE i64 gradient_of(i64 pair) { return pair >> HESSIAN_BITS; }

// How often each row is drawn for a tree.
struct Draws {
  const u64* thresholds;
  int n_thresholds;
  u64 key;

  DEVICE int times(u64 global_row) const {
    if (!n_thresholds) return 1;
    const u64 drawn = mix(key, global_row) >> 32;
    int times = 0;
    UNROLL_BY(1)
    for (int k = 0; k < n_thresholds; ++k) times += drawn >= thresholds[k];
    return times;
  }

  DEVICE i64 drawn_pair(i64 pair, u64 global_row, bool classes) const {
    if (!n_thresholds) return pair;
    const int n = times(global_row);
    return classes && n ? pair + i64(hessian_of(pair)) * (n - 1) : pair * n;
  }
};
