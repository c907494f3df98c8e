// Checks of a caller's arguments. Each throws a Failure that names the argument and the remedy.
#pragma once

#include "flashattn_ext.h"

namespace fae {

// Planning and workspace queries come before the caller has memory to point to.
enum class Pointers { ignore, check };

inline bool given(fae_tensor const& tensor) { return tensor.dtype != FAE_ABSENT; }

void validate(fae_forward_args const& args, Pointers pointers);
void validate(fae_forward_args const& forward, fae_backward_args const& args, Pointers pointers);

}  // namespace fae
