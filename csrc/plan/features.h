// The features that a call may need and that a kernel may take.
//
// api/describe.cpp finds the features of a call, csrc/kernel_table.txt declares those of each
// kernel, and dispatch chooses only a kernel that has declared all that the call needs. So a
// feature that is added here is refused until a section of the table lists it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>

namespace fae {

enum class Feature {
  // The formats of q, k and v. A call needs exactly one of these three.
  qkv_16bit,
  e4m3_kv,  // under 16-bit queries
  e4m3_qkv,

  // The lse of e4m3 queries, to the precision of a 16-bit call. If the kernel that computes out
  // does not take this, one that does runs as well (see plan_lse_pass in forward.cpp).
  e4m3_lse,
  score_offsets,
  block_descales,  // of k or v

  gqa,
  varlen,  // lengths that only the device knows
  window,  // a causal mask is a window too
  chunk,
  sinks,

  softcap,
  alibi,
  dropout,
  any_scale,  // a softmax_scale that is too small to be folded into exp2, or is negative

  attn_mask,  // in any of its forms
  attn_bias,
  strided_bias,  // one that cannot be loaded in tiles: float32, or not aligned as q must be

  kv_cache,
  paged,
  batch_invariant,
  tree_mask,
  key_ranges,

  qv,      // absorbed MLA, also where the caller gave v as the first channels of k
  sparse,  // a list of slots for each query and KV head
  // In a caller's own qv form, v's descale applies to one part of a score and k's to the other.
  qv_descales,

  // Only the backward pass needs these.
  dlse,
  deterministic,

  count
};

// How an error message names each feature, in the order of the enum.
inline constexpr char const* kFeatureNames[] = {"16-bit q, k and v",
                                                "e4m3 k and v with 16-bit q",
                                                "e4m3 q",
                                                "the lse of e4m3 q",
                                                "score_offsets",
                                                "descales for blocks of keys",
                                                "grouped heads",
                                                "cu_seqlens or seqused",
                                                "causal or window_size",
                                                "attention_chunk",
                                                "sinks",
                                                "softcap",
                                                "alibi_slopes",
                                                "dropout_p",
                                                "a softmax_scale near or below 0",
                                                "attn_mask",
                                                "attn_bias",
                                                "an attn_bias that is float32 or not aligned",
                                                "a KV cache",
                                                "block_table",
                                                "batch_invariant",
                                                "tree_mask",
                                                "key_ranges",
                                                "qv, or a v that is part of k",
                                                "indices",
                                                "qv with k_descale or v_descale",
                                                "a gradient of the lse",
                                                "deterministic"};
static_assert(std::size(kFeatureNames) == size_t(Feature::count), "Name every feature.");

// A set of an enum's values. std::bitset would do, but C++20 cannot fill one at compile time.
template <class Enum>
class EnumSet {
 public:
  constexpr EnumSet() = default;
  constexpr EnumSet(std::initializer_list<Enum> values) {
    for (Enum const value : values) add_if(true, value);
  }

  constexpr void add_if(bool condition, Enum value) { bits_ |= uint64_t(condition) << int(value); }
  constexpr bool has(Enum value) const { return bits_ >> int(value) & 1; }
  constexpr bool empty() const { return bits_ == 0; }
  constexpr bool covers(EnumSet other) const { return (other - *this).empty(); }

  constexpr EnumSet operator|(EnumSet other) const { return from_bits(bits_ | other.bits_); }
  constexpr EnumSet operator-(EnumSet other) const { return from_bits(bits_ & ~other.bits_); }
  constexpr bool operator==(EnumSet const&) const = default;

 private:
  static constexpr EnumSet from_bits(uint64_t bits) {
    EnumSet set;
    set.bits_ = bits;
    return set;
  }

  uint64_t bits_ = 0;
};

using Features = EnumSet<Feature>;
static_assert(int(Feature::count) <= 64);

}  // namespace fae
