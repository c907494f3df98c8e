// Checks of a caller's arguments. Each throws a Failure that names the argument and the remedy.
#pragma once

#include "api/argument.h"

namespace fae {

void validate(fae_forward_args const& args, Pointers pointers);
void validate(fae_forward_args const& forward, fae_backward_args const& args, Pointers pointers);

}  // namespace fae
