// What the trees' kernels share. gpugnok/ops/{gradients,histograms}.py describe the formats.
#pragma once

#include "common/common.cuh"

constexpr int BINS = 256, MASK_WORDS = BINS / 32, WORD_BINS = 8;
constexpr int COUNT = 0, HESSIAN = 1, GRADIENTS = 2;

struct alignas(16) GradientPair {
  i64 value, packed;

  DEVICE i64 hessian() const { return packed >> COUNT_BITS; }
};

DEVICE GradientPair load_pair(const i64* pairs, i64 row) {
  return reinterpret_cast<const GradientPair*>(pairs)[row];
}

DEVICE int goes_right(const u32* mask, int bin) { return mask[bin / 32] >> bin % 32 & 1; }

// A pair adds up in 32-bit limbs, which shared memory has atomics for. A limb holds at most
// LIMB_BITS bits of one row, so ITEM_ROWS rows cannot wrap it.
constexpr int LIMB_BITS = 19, LIMB_COUNT_BIT = 18;
constexpr u32 LIMB_MASK = (1u << LIMB_BITS) - 1;
static_assert(i64(ITEM_ROWS) << LIMB_BITS <= 1ll << 32, "a low limb could wrap");
static_assert(i64(ITEM_ROWS) << (GRADIENT_BITS - LIMB_BITS) <= 1ll << 31, "a high limb could wrap");
static_assert(ITEM_ROWS << (HESSIAN_BITS - LIMB_BITS) <= 1 << LIMB_COUNT_BIT, "no room to count");

// The top of a hessian shares its limb with a count of one.
DEVICE u32 counted_limb(i64 hessian) { return u32(hessian >> LIMB_BITS) | 1u << LIMB_COUNT_BIT; }

DEVICE u64 hessian_of_limbs(u32 low, u32 counted) {
  return low + (u64(counted & ((1u << LIMB_COUNT_BIT) - 1)) << LIMB_BITS);
}

// A thread block's next piece of work: up to ITEM_ROWS listed rows of one full histogram.
struct Item {
  i64 slot;
  const u32* rows;
  int count;
};

// `items` has each one's histogram, the start of its list, and its own place in that list.
DEVICE Item load_item(const i64* items, i64 item, const u32* order, const u32* lengths) {
  const i64 slot = items[3 * item], place = items[3 * item + 2];
  const i64 left = i64(lengths[slot]) - place;
  return {slot, order + items[3 * item + 1] + place,
          left < 0 ? 0 : int(lesser<i64>(left, ITEM_ROWS))};
}
