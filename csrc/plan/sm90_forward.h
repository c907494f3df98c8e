// The shape of a Hopper forward call's items: their tile, their heads, and whether blocks pair up.
#pragma once

#include "plan/plan.h"

namespace fae {

// Whether a kernel with more than two math groups beats one with two, which wastes less on the ends
// of sequences and on the last round of items. `rows` are a sequence's queries, on average.
bool large_tiles_pay(BatchLayout const& layout, int rows, Kernel const& kernel,
                     Device const& device);

// Lets the items of `p.schedule` take several heads, and its blocks pair up, where that pays.
// `usual` has the mean lengths, or a cache's slots for its keys.
void shape_forward_items(InferenceParams& p, Sequence const& usual, Kernel const& kernel,
                         Device const& device);

}  // namespace fae
