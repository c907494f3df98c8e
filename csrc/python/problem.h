// From Python's Problem (flashattn_ext/_core/problem.py) to the arguments of the C API. One table
// in problem.cpp says where each field, and each gradient, goes.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <utility>
#include <vector>

#include "flashattn_ext.h"

namespace fae::python {

// Matches the table against the name and role of each field of Problem, and throws if they differ.
// Must come before the functions below.
void use_problem_fields(std::vector<std::pair<std::string, std::string>> const& fields);

// The problem as the C API takes it, in both passes. The caller adds out and lse.
fae_forward_args to_forward_args(pybind11::tuple const& problem, int32_t kernels);

// The same for planning, with an out and lse that have no memory. If the problem has fp8=True, this
// is the attention call that follows the quantiser.
fae_forward_args to_planned_args(pybind11::tuple const& problem, int32_t kernels);

// `args` with every pointer null.
fae_forward_args without_addresses(fae_forward_args args);

// The results of `args`, contiguous and without memory. A q or v of a wrong shape gives some shape,
// since the C library refuses the inputs before it looks at the results.
fae_tensor unallocated_out(pybind11::tuple const& problem, fae_forward_args const& args);
fae_tensor unallocated_lse(fae_forward_args const& args);

// `gradients` has a tensor by the name of each field, other than q, k and v, that gets one.
void set_other_gradients(fae_backward_args& args, pybind11::dict const& gradients);

// For planning: a gradient without memory for each differentiable tensor of `args.forward`.
void set_unallocated_gradients(fae_backward_args& args);

// Whether the problem has fp8=True.
bool quantizes(pybind11::tuple const& problem);

}  // namespace fae::python
