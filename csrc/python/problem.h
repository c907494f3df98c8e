// From a flashattn_ext._core.problem.Problem to the arguments of the C API.
#pragma once

#include <pybind11/pybind11.h>

#include "flashattn_ext.h"

namespace fae::python {

enum class Pass { forward, backward };

// Without the results.
fae_forward_args to_forward_args(pybind11::tuple const& problem, int32_t kernels, Pass pass);

// With results that have no memory. If the problem quantises, this is the call that comes after.
fae_forward_args to_planned_args(pybind11::tuple const& problem, int32_t kernels, Pass pass);

// Whether it has fp8=True.
bool quantizes(pybind11::tuple const& problem);

// A contiguous tensor with no memory behind it, which is all that a plan needs of a result.
fae_tensor unallocated_like(fae_tensor const& tensor);

}  // namespace fae::python
