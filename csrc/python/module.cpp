// flashattn_ext._C: tensors to the C API's structs, and statuses to exceptions.
//
// Python passes addresses as integers, and owns all memory.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

#include "flashattn_ext.h"
#include "tensors.h"

namespace py = pybind11;

namespace fae::python {
namespace {

void check(fae_status status) {
  if (status == FAE_OK) return;
  PyObject* const type = status == FAE_INVALID_ARGUMENT ? PyExc_ValueError
                         : status == FAE_UNSUPPORTED    ? PyExc_NotImplementedError
                                                        : PyExc_RuntimeError;
  PyErr_SetString(type, fae_last_error());
  throw py::error_already_set();
}

// Reads a flashattn_ext._problem.Problem. That is a tuple, and an index is far cheaper than a name.
class ProblemReader {
 public:
  explicit ProblemReader(py::tuple const& problem) : problem_(problem) {}

  py::handle next() { return problem_[index_++].ptr(); }
  fae_tensor tensor(char const* name) { return to_tensor(next(), name); }
  float real() { return next().cast<float>(); }
  int32_t integer() { return next().cast<int32_t>(); }

 private:
  py::tuple const& problem_;
  size_t index_ = 0;
};

fae_forward_args to_forward_args(py::tuple const& problem, int32_t kernels) {
  fae_forward_args args = FAE_FORWARD_ARGS_INIT;
  ProblemReader fields(problem);
  args.q = fields.tensor("q");
  args.k = fields.tensor("k");
  args.v = fields.tensor("v");
  args.sinks = fields.tensor("sinks");
  args.alibi_slopes = fields.tensor("alibi_slopes");
  args.cu_seqlens_q = fields.tensor("cu_seqlens_q");
  args.cu_seqlens_k = fields.tensor("cu_seqlens_k");
  args.seqused_q = fields.tensor("seqused_q");
  args.seqused_k = fields.tensor("seqused_k");
  args.rng_state = fields.tensor("rng_state");
  if (py::handle scale = fields.next(); !scale.is_none()) args.softmax_scale = scale.cast<float>();
  args.softcap = fields.real();
  args.dropout_p = fields.real();
  args.window_left = fields.integer();
  args.window_right = fields.integer();
  args.attention_chunk = fields.integer();
  args.kernels = kernels;
  return args;
}

// Plans a pass, gets just the workspace that it needs from `allocate`, and launches it.
template <class Args, class Plan, class Launch>
void run(Args const& args, Plan make_plan, Launch launch, py::handle allocate, uintptr_t stream) {
  fae_plan plan = FAE_PLAN_INIT;
  check(make_plan(&args, nullptr, &plan));
  // torch reuses memory in stream order, so the workspace may be freed once the launch is queued.
  py::object const workspace =
      plan.workspace_bytes > 0 ? allocate(plan.workspace_bytes) : py::none();
  void* const memory = data_of(workspace);
  fae_status status;
  {
    py::gil_scoped_release const unlocked;  // a launch blocks while the GPU's queue is full
    status = launch(&args, memory, plan.workspace_bytes, reinterpret_cast<fae_stream>(stream));
  }
  check(status);
}

void forward(py::tuple const& problem, int32_t kernels, py::handle out, py::handle lse,
             uintptr_t error_word, py::handle allocate, uintptr_t stream) {
  fae_forward_args args = to_forward_args(problem, kernels);
  args.out = to_tensor(out, "out");
  args.lse = to_tensor(lse, "lse");
  args.error_word = reinterpret_cast<int32_t*>(error_word);
  run(args, fae_forward_plan, fae_forward, allocate, stream);
}

void backward(py::tuple const& problem, int32_t kernels, py::handle out, py::handle lse,
              py::handle dout, py::handle dlse, py::handle dq, py::handle dk, py::handle dv,
              py::handle dsinks, bool deterministic, uintptr_t error_word, py::handle allocate,
              uintptr_t stream) {
  fae_forward_args forward = to_forward_args(problem, kernels);
  forward.out = to_tensor(out, "out");
  forward.lse = to_tensor(lse, "lse");
  forward.error_word = reinterpret_cast<int32_t*>(error_word);
  fae_backward_args args = FAE_BACKWARD_ARGS_INIT;
  args.forward = &forward;
  args.dout = to_tensor(dout, "dout");
  args.dlse = to_tensor(dlse, "dlse");
  args.dq = to_tensor(dq, "dq");
  args.dk = to_tensor(dk, "dk");
  args.dv = to_tensor(dv, "dv");
  args.dsinks = to_tensor(dsinks, "dsinks");
  args.deterministic = deterministic;
  run(args, fae_backward_plan, fae_backward, allocate, stream);
}

// A compute capability and a count of multiprocessors, or nothing for the current device.
using Gpu = std::optional<std::pair<int32_t, int32_t>>;

template <class Args, class Plan>
py::tuple plan_for(Args const& args, Plan make_plan, Gpu const& gpu) {
  fae_device device = FAE_DEVICE_INIT;
  if (gpu) std::tie(device.compute_capability, device.sm_count) = *gpu;
  fae_plan plan = FAE_PLAN_INIT;
  check(make_plan(&args, gpu ? &device : nullptr, &plan));
  return py::make_tuple(plan.kernels, plan.kernel, plan.tile_q, plan.tile_kv, plan.splits,
                        plan.workspace_bytes);
}

// A contiguous tensor with no memory behind it, which is all that a plan needs of a result.
fae_tensor unallocated(int32_t dtype, std::vector<int64_t> const& sizes) {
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

fae_tensor unallocated_like(fae_tensor const& tensor) {
  return unallocated(tensor.dtype, {tensor.sizes, tensor.sizes + tensor.ndim});
}

fae_forward_args to_planned_args(py::tuple const& problem, int32_t kernels) {
  fae_forward_args args = to_forward_args(problem, kernels);
  args.out = unallocated(args.q.dtype, problem.attr("out_shape").cast<std::vector<int64_t>>());
  args.lse = unallocated(FAE_FLOAT32, problem.attr("lse_shape").cast<std::vector<int64_t>>());
  return args;
}

py::tuple plan_forward(py::tuple const& problem, int32_t kernels, Gpu const& gpu) {
  return plan_for(to_planned_args(problem, kernels), fae_forward_plan, gpu);
}

py::tuple plan_backward(py::tuple const& problem, int32_t kernels, bool deterministic,
                        Gpu const& gpu) {
  fae_forward_args const forward = to_planned_args(problem, kernels);
  fae_backward_args args = FAE_BACKWARD_ARGS_INIT;
  args.forward = &forward;
  args.dout = forward.out;
  args.dq = unallocated_like(forward.q);
  args.dk = unallocated_like(forward.k);
  args.dv = unallocated_like(forward.v);
  args.dsinks = unallocated_like(forward.sinks);
  args.deterministic = deterministic;
  return plan_for(args, fae_backward_plan, gpu);
}

py::list kernel_names() {
  py::list names;
  for (int index = 0; char const* name = fae_kernel_name(index); ++index) names.append(name);
  return names;
}

}  // namespace
}  // namespace fae::python

PYBIND11_MODULE(_C, module) {
  using namespace fae::python;
  module.doc() = "The C library of flashattn_ext. Private: _C.pyi describes it.";
  module.def("use_tensor_type", use_tensor_type);
  module.def("forward", forward);
  module.def("backward", backward);
  module.def("plan_forward", plan_forward);
  module.def("plan_backward", plan_backward);
  module.def("kernel_names", kernel_names);
  module.def("index_error_message", fae_index_error_message);
  module.def("version", fae_version);
}
