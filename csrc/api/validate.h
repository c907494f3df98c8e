// Checks of a caller's arguments. Each throws a Failure that names the argument and the remedy.
#pragma once

#include "api/argument.h"

namespace fae {

void validate(fae_forward_args const& args, Pointers pointers);
void validate(fae_forward_args const& forward, fae_backward_args const& args, Pointers pointers);

// score_offsets is an input of fae_forward and a result of fae_quantize_fp8.
Argument check_score_offsets(fae_tensor const& offsets, fae_tensor const& q, Pointers pointers);

// Checks that nothing which a valid call writes, the first `bytes` of the workspace included,
// overlaps another argument.
void check_memory(fae_forward_args const* given, void* workspace, size_t bytes);
void check_memory(fae_backward_args const* given, void* workspace, size_t bytes);

}  // namespace fae
