// Reads torch tensors through DLPack's C exchange API. That is a table of plain C functions, so
// this module does not link libtorch, and one binary works with many versions of torch.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "api/footprint.h"
#include "flashattn_ext.h"

namespace fae::python {

// Takes the exchange API from torch.Tensor. Must come before the functions below.
void use_tensor_type(pybind11::handle type);

// Describes `tensor` without owning it. None gives an absent tensor. `name` is for messages.
fae_tensor to_tensor(pybind11::handle tensor, char const* name);

// The address of a tensor of any dtype. None gives nullptr.
void* data_of(pybind11::handle tensor);

// Nothing unless `value` is a tensor with elements. Nor if it has more dimensions than any argument
// may have, which `to_tensor` refuses.
std::optional<Footprint> footprint_of(pybind11::handle value);

}  // namespace fae::python
