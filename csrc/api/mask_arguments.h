// The arguments that describe an attn_mask, in any of its forms, and an attn_bias.
#pragma once

#include "api/argument.h"
#include "common/params/auxiliary.h"

namespace fae {

// Those of a call whose q and k have been checked.
class MaskArguments {
 public:
  explicit MaskArguments(fae_forward_args const& args) : args_(args) {}

  void check(Pointers pointers) const;
  void check_dbias(fae_tensor const& dbias, Pointers pointers) const;

  // A call without scores has neither, so that no kernel meets a mask or bias without elements.
  bool has_mask() const { return has_scores() && mask_name(); }
  bool has_bias() const { return has_scores() && given(args_.attn_bias); }
  bool has_ranges() const { return has_scores() && given(args_.mask_ranges); }
  bool has_strided_bias() const;

  // Planning adds what lies in the workspace: the ranges' summaries, and a bool mask's blocks.
  BlockMask block_mask() const;
  PackMaskParams bool_mask() const;
  Bias bias() const;

 private:
  // (batch, heads, queries, keys)
  Shape scores() const {
    return {args_.q.sizes[0], args_.q.sizes[2], args_.q.sizes[1], args_.k.sizes[1]};
  }
  bool has_scores() const { return !scores().empty(); }

  // Of the first form of mask that is given, or null.
  char const* mask_name() const;

  void check_combination() const;
  void check_bool_mask(Pointers pointers) const;
  void check_blocks(Pointers pointers) const;
  void check_ranges(Pointers pointers) const;
  void check_bias(Pointers pointers) const;

  fae_forward_args const& args_;
};

BiasGradient bias_gradient_of(fae_tensor const& dbias);

// The blocks that a bool mask is packed into. Refuses more than an int can number.
Shape packed_shape(char const* name, Shape const& mask);

// The input of the pack kernel. `shape` is the mask's own, or has 1 for an axis of stride 0.
PackMaskParams pack_params_of(fae_tensor const& mask, Shape const& shape);

}  // namespace fae
