#include "tensors.h"

#include <ATen/dlpack.h>

#include <iterator>
#include <stdexcept>
#include <string>

namespace py = pybind11;

namespace fae::python {
namespace {

DLPackDLTensorFromPyObjectNoSync describe_tensor = nullptr;
PyTypeObject* tensor_type = nullptr;

DLTensor describe(py::handle tensor) {
  if (describe_tensor == nullptr) throw std::logic_error("Call use_tensor_type first.");
  DLTensor result;
  if (describe_tensor(tensor.ptr(), &result) != 0) throw py::error_already_set();
  return result;
}

void* first_element(DLTensor const& tensor) {
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

fae_dtype to_dtype(DLDataType type) {
  if (type.code == kDLFloat && type.bits == 16) return FAE_FLOAT16;
  if (type.code == kDLBfloat && type.bits == 16) return FAE_BFLOAT16;
  if (type.code == kDLFloat && type.bits == 32) return FAE_FLOAT32;
  if (type.code == kDLInt && type.bits == 32) return FAE_INT32;
  if (type.code == kDLInt && type.bits == 64) return FAE_INT64;
  if (type.code == kDLFloat8_e4m3fn) return FAE_FLOAT8_E4M3;
  if (type.code == kDLBool && type.bits == 8) return FAE_BOOL;
  return FAE_ABSENT;
}

[[noreturn]] void reject(py::handle tensor, char const* name, char const* attribute,
                         char const* remedy) {
  std::string const value = py::str(tensor.attr(attribute));
  throw py::value_error(std::string(name) + " has " + attribute + " " + value + ". " + remedy);
}

}  // namespace

void use_tensor_type(py::handle type) {
  tensor_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
  py::object const capsule = type.attr("__dlpack_c_exchange_api__");
  auto const* header = static_cast<DLPackExchangeAPIHeader const*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (header == nullptr) throw py::error_already_set();
  // A newer torch keeps the tables of older major versions in a chain.
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  if (header != nullptr) {
    describe_tensor =
        reinterpret_cast<DLPackExchangeAPI const*>(header)->dltensor_from_py_object_no_sync;
  }
  if (describe_tensor == nullptr) {
    throw std::runtime_error(
        "This torch lacks the version of DLPack that flashattn_ext was built with. Reinstall "
        "flashattn_ext with `pip install --no-build-isolation`, which builds it for this torch.");
  }
}

fae_tensor to_tensor(py::handle tensor, char const* name) {
  fae_tensor result = FAE_TENSOR_INIT;
  if (tensor.is_none()) return result;
  DLTensor const source = describe(tensor);
  result.dtype = to_dtype(source.dtype);
  if (result.dtype == FAE_ABSENT) {
    reject(tensor, name, "dtype",
           "On the GPU, pass q, k and v as float16, bfloat16 or float8_e4m3fn, offsets, lengths "
           "and tables as int32, and slopes and descales as float32.");
  }
  if (source.ndim > std::ssize(result.sizes)) {
    reject(tensor, name, "shape", "Pass a tensor of at most 4 dimensions.");
  }
  result.data = first_element(source);
  result.ndim = source.ndim;
  for (int dim = 0; dim < source.ndim; ++dim) {
    result.sizes[dim] = source.shape[dim];
    result.strides[dim] = source.strides[dim];
  }
  return result;
}

void* data_of(py::handle tensor) {
  return tensor.is_none() ? nullptr : first_element(describe(tensor));
}

std::optional<Footprint> footprint_of(py::handle value) {
  if (!PyObject_TypeCheck(value.ptr(), tensor_type)) return std::nullopt;
  DLTensor const tensor = describe(value);
  size_t const ndim = tensor.ndim;
  return Footprint::of(first_element(tensor), tensor.dtype.bits / 8, {tensor.shape, ndim},
                       tensor.strides);
}

}  // namespace fae::python
