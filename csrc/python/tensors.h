// Reads torch tensors through DLPack's C exchange API. That is a table of plain C functions, so
// this module does not link libtorch, and one binary works with many versions of torch.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <span>

#include "api/footprint.h"
#include "flashattn_ext.h"

namespace fae::python {

// Takes the exchange API from torch.Tensor. Must come before the functions below.
void use_tensor_type(pybind11::handle type);

// Describes `tensor` without owning it. None gives an absent tensor. `name` is for messages.
fae_tensor to_tensor(pybind11::handle tensor, char const* name);

// A contiguous tensor with no memory behind it, which is all that a plan needs of a result.
fae_tensor unallocated(int32_t dtype, std::span<int64_t const> sizes);

// One with the dtype and sizes of `model`.
fae_tensor unallocated_like(fae_tensor const& model);

// Gives `tensor` memory, which the result owns, from Python's `empty_strided(sizes, strides,
// dtype)`. An absent tensor gives None.
pybind11::object allocate(fae_tensor& tensor, pybind11::handle empty_strided);

// Makes the GPU of a tensor the current one while it lives, as `with torch.cuda.device(...)` does.
class DeviceGuard {
 public:
  explicit DeviceGuard(pybind11::handle tensor);
  DeviceGuard(DeviceGuard const&) = delete;
  ~DeviceGuard();

  int index() const { return index_; }
  fae_stream stream() const { return stream_; }  // torch's current one on that GPU

 private:
  int index_ = -1;  // for a CPU tensor, which only the tests' simulated GPU takes
  int previous_ = -1;
  fae_stream stream_ = nullptr;
};

// Nothing unless `value` is a tensor with elements. Nor if it has more dimensions than any argument
// may have, which `to_tensor` refuses.
std::optional<Footprint> footprint_of(pybind11::handle value);

}  // namespace fae::python
