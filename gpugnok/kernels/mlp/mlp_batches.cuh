// Finding a step's rows. gpugnok/ops/mlp/batching.py describes the scheme.
#pragma once

#include "common/common.cuh"

struct Holdout {
  i64 rows, key, held;
};

// One partition in one window, which covers the places from `low` up to `high` of its `rows`.
struct Share {
  i64 rows, low, high, key;
  // Where the partition's first block would stand in the window's list.
  i64 first_block;
  i64 steps;
  Holdout holdout;

  DEVICE i64 begin(i64 step) const { return rows * step / steps; }
};

DEVICE bool is_held(i64 row, Holdout holdout) {
  if (holdout.held == 0) return false;
  const i64 run = ((row + 1) * holdout.held - 1) / holdout.rows;
  const i64 first = holdout.rows * run / holdout.held;
  const i64 length = holdout.rows * (run + 1) / holdout.held - first;
  u64 bits = u64(holdout.key) + u64(run);
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
  return row == first + i64((bits ^ bits >> 31) % u64(length));
}

// A bijection on the bits that `count` needs, repeated until it lands below it. Key 0 moves
// nothing.
DEVICE i64 permute(i64 place, i64 count, u64 key) {
  int bits = 1;
  while (i64(1) << bits < count) ++bits;
  u64 value = place;
  while (key) {
    u64 salt = key;
    UNROLL
    for (int round = 0; round < 4; ++round) {
      salt = salt * 0xd1342543de82ef95ull + 1;
      value = (value + (salt >> 24)) * 0x9e3779b97f4a7c15ull & ((1ull << bits) - 1);
      value ^= value >> (bits + 1) / 2;
    }
    if (value < u64(count)) break;
  }
  return value;
}

// Where the row at this place of a share lies, or -1 if it is held out or has no weight.
// `first_row` is the global number of the first row at hand, or -1 for the blocks end to end.
DEVICE i64 pick(const Share& share, i64 place, const i64* blocks, i64 first_row,
                const real* weights) {
  const i64 moved = share.low + permute(place - share.low, share.high - share.low, share.key);
  const i64 entry = share.first_block + moved / BLOCK_ROWS;
  const i64 row = blocks[entry] * BLOCK_ROWS + moved % BLOCK_ROWS;
  const i64 at = first_row < 0 ? entry * BLOCK_ROWS + moved % BLOCK_ROWS : row - first_row;
  return is_held(row, share.holdout) || (weights && weights[at] == 0) ? -1 : at;
}
