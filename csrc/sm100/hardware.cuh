// The namespace `hw`: all that the kernel does which a Hopper GPU cannot, and all that it waits
// for.
//
// The tests put a model in its place, and so run the same kernel without a Blackwell GPU. The model
// has every name of tcgen05.cuh, where they are explained. See docs/blackwell.md.
#pragma once

#ifdef FAE_TCGEN05_MODEL
#include "sm100/model/model.cuh"
#else
#include "sm100/tcgen05.cuh"
#endif
