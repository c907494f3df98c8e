#include "tensors.h"

#include <ATen/dlpack.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <stdexcept>
#include <string>

namespace py = pybind11;

namespace fae::python {
namespace {

DLPackDLTensorFromPyObjectNoSync describe_tensor = nullptr;
DLPackCurrentWorkStream current_stream = nullptr;
PyTypeObject* tensor_type = nullptr;
py::handle exchange_device, maybe_exchange_device;  // None in a torch without CUDA
std::array<py::handle, FAE_BOOL + 1> torch_dtypes;  // by fae_dtype; FAE_BOOL stands for bytes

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

py::tuple to_tuple(int64_t const* values, int count) {
  py::tuple tuple(count);
  for (int index = 0; index < count; ++index) {
    PyTuple_SET_ITEM(tuple.ptr(), index, py::int_(values[index]).release().ptr());
  }
  return tuple;
}

void look_up_in_torch() {
  py::module_ const torch = py::module_::import("torch");
  exchange_device = py::getattr(torch.attr("_C"), "_cuda_exchangeDevice", py::none()).release();
  maybe_exchange_device =
      py::getattr(torch.attr("_C"), "_cuda_maybeExchangeDevice", py::none()).release();
  for (auto const& [dtype, name] : {std::pair{FAE_FLOAT16, "float16"},
                                    {FAE_BFLOAT16, "bfloat16"},
                                    {FAE_FLOAT32, "float32"},
                                    {FAE_INT32, "int32"},
                                    {FAE_INT64, "int64"},
                                    {FAE_FLOAT8_E4M3, "float8_e4m3fn"},
                                    {FAE_BOOL, "uint8"}}) {
    torch_dtypes[dtype] = py::object(torch.attr(name)).release();
  }
}

}  // namespace

void use_tensor_type(py::handle type) {
  look_up_in_torch();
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
    auto const* const api = reinterpret_cast<DLPackExchangeAPI const*>(header);
    describe_tensor = api->dltensor_from_py_object_no_sync;
    current_stream = api->current_work_stream;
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

fae_tensor unallocated(int32_t dtype, std::span<int64_t const> sizes) {
  fae_tensor tensor = FAE_TENSOR_INIT;
  if (sizes.size() > std::size(tensor.sizes)) throw std::logic_error("Too many dimensions.");
  tensor.dtype = dtype;
  tensor.ndim = static_cast<int32_t>(sizes.size());
  int64_t stride = 1;
  for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
    tensor.sizes[dim] = sizes[dim];
    tensor.strides[dim] = stride;
    stride *= std::max<int64_t>(sizes[dim], 1);
  }
  return tensor;
}

fae_tensor unallocated_like(fae_tensor const& model) {
  return unallocated(model.dtype, {model.sizes, model.sizes + model.ndim});
}

py::object allocate(fae_tensor& tensor, py::handle empty_strided) {
  if (tensor.dtype == FAE_ABSENT) return py::none();
  py::object memory =
      empty_strided(to_tuple(tensor.sizes, tensor.ndim), to_tuple(tensor.strides, tensor.ndim),
                    torch_dtypes[tensor.dtype]);
  tensor.data = first_element(describe(memory));
  return memory;
}

DeviceGuard::DeviceGuard(py::handle tensor) {
  DLDevice const device = describe(tensor).device;
  if (device.device_type != kDLCUDA) return;
  void* stream = nullptr;
  if (current_stream(kDLCUDA, device.device_id, &stream) != 0) throw py::error_already_set();
  stream_ = static_cast<fae_stream>(stream);
  previous_ = exchange_device(device.device_id).cast<int>();
  index_ = device.device_id;
}

DeviceGuard::~DeviceGuard() {
  if (previous_ == index_) return;
  try {
    maybe_exchange_device(previous_);  // which creates no context on a GPU that has none
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("restoring the current GPU");
  }
}

std::optional<Footprint> footprint_of(py::handle value) {
  if (!PyObject_TypeCheck(value.ptr(), tensor_type)) return std::nullopt;
  DLTensor const tensor = describe(value);
  size_t const ndim = tensor.ndim;
  return Footprint::of(first_element(tensor), tensor.dtype.bits / 8, {tensor.shape, ndim},
                       tensor.strides);
}

}  // namespace fae::python
