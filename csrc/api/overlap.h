// Refuses a call that would write to memory which it also reads, or writes twice. Tensors whose
// elements are interleaved, such as the q, k and v of a packed qkv, do not overlap.
#pragma once

#include <initializer_list>
#include <span>

#include "flashattn_ext.h"

namespace fae {

// A tensor argument whose dtype and shape have been checked. It may be absent.
struct Buffer {
  char const* name;
  fae_tensor const& tensor;
  // For a result: the inputs that it may replace, if it has their address, dtype and layout.
  std::span<fae_tensor const> in_place_of = {};
};

// Each of `results` must be apart from itself, from the other results, and from `inputs`.
void check_overlap(std::initializer_list<Buffer> results, std::initializer_list<Buffer> inputs);

// Whether each index names the same element in both.
bool is_same_view(fae_tensor const& a, fae_tensor const& b);

// Memory that a call takes as a bare pointer, which may be null.
fae_tensor as_bytes(void* data, size_t bytes);

}  // namespace fae
