// flashattn_ext._C, the binding: it turns tensors into the C API's structs, calls the C library,
// and turns a status into an exception.
//
// A call runs on the GPU of its tensors, and on torch's current stream there. Python owns all
// memory, and passes two functions. `error_word(gpu)` gives the address where the kernels report a
// bad index. `empty_strided` allocates the workspace, and the results that are not given.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "flashattn_ext.h"
#include "overlap.h"
#include "problem.h"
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

template <class Args, class Plan>
fae_plan plan_of(Args const& args, Plan make_plan, fae_device const* device = nullptr) {
  fae_plan plan = FAE_PLAN_INIT;
  check(make_plan(&args, device, &plan));
  return plan;
}

// Allocates the workspace, and launches.
template <class Args, class Launch>
fae_status try_to_run(Args const& args, size_t workspace_bytes, Launch launch,
                      py::handle empty_strided, DeviceGuard const& gpu) {
  fae_tensor workspace = FAE_TENSOR_INIT;
  if (workspace_bytes > 0) workspace = unallocated(FAE_BOOL, std::array{int64_t(workspace_bytes)});
  // torch reuses memory in stream order, so the workspace may be freed once the launch is queued.
  py::object const memory = allocate(workspace, empty_strided);
  py::gil_scoped_release const unlocked;  // a launch blocks while the GPU's queue is full
  return launch(&args, workspace.data, workspace_bytes, gpu.stream());
}

template <class Args, class Launch>
void run(Args const& args, size_t workspace_bytes, Launch launch, py::handle empty_strided,
         DeviceGuard const& gpu) {
  check(try_to_run(args, workspace_bytes, launch, empty_strided, gpu));
}

template <class Args>
void run_without_workspace(Args const& args, fae_status (*function)(Args const*, fae_stream),
                           DeviceGuard const& gpu) {
  auto const launch = [&](Args const*, void*, size_t, fae_stream on) {
    return function(&args, on);
  };
  run(args, 0, launch, py::none(), gpu);
}

int32_t* address_of(py::handle error_word, DeviceGuard const& gpu) {
  return reinterpret_cast<int32_t*>(error_word(gpu.index()).cast<uintptr_t>());
}

// Only a call with index tensors needs an error word.
fae_forward_args attention_of(py::tuple const& problem, int32_t kernels, py::handle error_word,
                              DeviceGuard const& gpu) {
  fae_forward_args args = to_forward_args(problem, kernels);
  auto const is_given = [](fae_tensor const* tensor) { return tensor->dtype != FAE_ABSENT; };
  std::array const indices = {&args.cu_seqlens_q, &args.seqused_q, &args.seqused_k, &args.indices};
  if (args.kv_cache || std::ranges::any_of(indices, is_given)) {
    args.error_word = address_of(error_word, gpu);
  }
  return args;
}

// Sets out and lse in `args`, and returns them. out is allocated if it is None.
py::tuple set_results(fae_forward_args& args, py::tuple const& problem, py::object out,
                      bool with_lse, py::handle empty_strided) {
  args.out = out.is_none() ? unallocated_out(problem, args) : to_tensor(out, "out");
  if (out.is_none()) out = allocate(args.out, empty_strided);
  if (with_lse) args.lse = unallocated_lse(args);
  return py::make_tuple(out, allocate(args.lse, empty_strided));
}

// A model's layers repeat one call, so the size of the last workspace is tried without a query. It
// may be too small even so, since a plan also depends on the GPU and on the alignment of a bias.
void attend(fae_forward_args const& args, py::handle empty_strided, DeviceGuard const& gpu) {
  thread_local struct {
    fae_forward_args call;
    size_t workspace_bytes;
  } last = {};
  fae_forward_args const call = without_addresses(args);
  if (std::memcmp(&call, &last.call, sizeof(call)) == 0) {
    fae_status const status =
        try_to_run(args, last.workspace_bytes, fae_forward, empty_strided, gpu);
    if (status != FAE_WORKSPACE_TOO_SMALL) return check(status);
  }
  last = {call, plan_of(args, fae_forward_plan).workspace_bytes};
  run(args, last.workspace_bytes, fae_forward, empty_strided, gpu);
}

py::tuple forward(py::tuple const& problem, int32_t kernels, py::object const& out, bool with_lse,
                  py::handle error_word, py::handle empty_strided) {
  DeviceGuard const gpu(problem[0]);
  fae_forward_args args = attention_of(problem, kernels, error_word, gpu);
  py::tuple const results = set_results(args, problem, out, with_lse, empty_strided);
  attend(args, empty_strided, gpu);
  return results;
}

// Writes k and v to the cache of `problem`, and attends to the longer cache.
py::tuple append_and_forward(py::tuple const& problem, int32_t kernels, py::object const& out,
                             bool with_lse, py::handle k, py::handle v, py::handle rotary_cos,
                             py::handle rotary_sin, bool rotary_interleaved, bool q_advances,
                             py::handle cu_seqlens_k_new, py::handle error_word,
                             py::handle empty_strided) {
  DeviceGuard const gpu(problem[0]);
  fae_forward_args attention = attention_of(problem, kernels, error_word, gpu);
  py::tuple const results = set_results(attention, problem, out, with_lse, empty_strided);
  // A call that will be refused must not write first. A plan does not look at addresses, but if one
  // is not aligned, Python repeats the call on a copy, which writes the same tokens again.
  plan_of(attention, fae_forward_plan);

  fae_append_args args = FAE_APPEND_ARGS_INIT;
  args.k = to_tensor(k, "k");
  args.v = to_tensor(v, "v");
  args.k_cache = attention.k;
  args.v_cache = attention.v;
  args.cache_seqlens = attention.seqused_k;
  args.seqused_k = unallocated_like(attention.seqused_k);
  args.seqused_q = attention.seqused_q;
  args.cu_seqlens_k_new = to_tensor(cu_seqlens_k_new, "cu_seqlens_k_new");
  args.cu_seqlens_q = attention.cu_seqlens_q;
  args.block_table = attention.block_table;
  args.cache_batch_idx = attention.cache_batch_idx;
  args.cache_leftpad = attention.cache_leftpad;
  args.k_descale = attention.k_descale;
  args.v_descale = attention.v_descale;
  args.rotary_cos = to_tensor(rotary_cos, "rotary_cos");
  args.rotary_sin = to_tensor(rotary_sin, "rotary_sin");
  args.q = attention.q;
  if (!rotary_cos.is_none()) args.q_rotated = unallocated_like(attention.q);
  args.rotary_interleaved = rotary_interleaved;
  args.q_advances = q_advances;
  args.error_word = attention.error_word;
  py::object const new_ends = allocate(args.seqused_k, empty_strided);
  py::object const q_rotated = allocate(args.q_rotated, empty_strided);
  size_t workspace_bytes = 0;
  check(fae_append_kv_workspace(&args, &workspace_bytes));
  run(args, workspace_bytes, fae_append_kv, empty_strided, gpu);

  attention.seqused_k = args.seqused_k;
  if (!q_rotated.is_none()) attention.q = args.q_rotated;
  attend(attention, empty_strided, gpu);
  return results;
}

void write_kv(py::handle k, py::handle v, py::handle k_cache, py::handle v_cache, py::handle slots,
              py::handle k_descale, py::handle v_descale, py::handle error_word) {
  DeviceGuard const gpu(k);
  fae_write_args args = FAE_WRITE_ARGS_INIT;
  args.k = to_tensor(k, "k");
  args.v = to_tensor(v, "v");
  args.k_cache = to_tensor(k_cache, "k_cache");
  args.v_cache = to_tensor(v_cache, "v_cache");
  args.slots = to_tensor(slots, "slots");
  args.k_descale = to_tensor(k_descale, "k_descale");
  args.v_descale = to_tensor(v_descale, "v_descale");
  args.error_word = address_of(error_word, gpu);
  run_without_workspace(args, fae_write_kv, gpu);
}

void merge(py::sequence const& outs, py::sequence const& lses, py::handle out, py::handle lse) {
  DeviceGuard const gpu(out);
  std::vector<fae_tensor> part_outs, part_lses;
  for (size_t index = 0; index < outs.size(); ++index) {
    part_outs.push_back(to_tensor(outs[index], "outs"));
    part_lses.push_back(to_tensor(lses[index], "lses"));
  }
  fae_merge_args args = FAE_MERGE_ARGS_INIT;
  args.count = part_outs.size();
  args.outs = part_outs.data();
  args.lses = part_lses.data();
  args.out = to_tensor(out, "out");
  args.lse = to_tensor(lse, "lse");
  run(args, 0, fae_merge, py::none(), gpu);
}

// Returns dq, dk and dv, which are allocated if `gradients` is None.
py::object backward(py::tuple const& problem, int32_t kernels, py::handle out, py::handle lse,
                    py::handle dout, py::object gradients, py::handle dlse,
                    py::dict const& other_gradients, bool deterministic, py::handle error_word,
                    py::handle empty_strided) {
  DeviceGuard const gpu(problem[0]);
  fae_forward_args forward = attention_of(problem, kernels, error_word, gpu);
  forward.out = to_tensor(out, "out");
  forward.lse = to_tensor(lse, "lse");
  fae_backward_args args = FAE_BACKWARD_ARGS_INIT;
  args.forward = &forward;
  args.dout = to_tensor(dout, "dout");
  args.dlse = to_tensor(dlse, "dlse");
  if (gradients.is_none()) {
    args.dq = unallocated_like(forward.q);
    args.dk = unallocated_like(forward.k);
    args.dv = unallocated_like(forward.v);
    gradients = py::make_tuple(allocate(args.dq, empty_strided), allocate(args.dk, empty_strided),
                               allocate(args.dv, empty_strided));
  } else {
    py::sequence const given = gradients;
    args.dq = to_tensor(given[0], "dq");
    args.dk = to_tensor(given[1], "dk");
    args.dv = to_tensor(given[2], "dv");
  }
  set_other_gradients(args, other_gradients);
  args.deterministic = deterministic;
  run(args, plan_of(args, fae_backward_plan).workspace_bytes, fae_backward, empty_strided, gpu);
  return gradients;
}

// A compute capability and a count of multiprocessors, or nothing for the current device.
using Gpu = std::optional<std::pair<int32_t, int32_t>>;

template <class Args, class Plan>
py::tuple plan_for(Args const& args, Plan make_plan, Gpu const& gpu) {
  fae_device device = FAE_DEVICE_INIT;
  if (gpu) std::tie(device.compute_capability, device.sm_count) = *gpu;
  fae_plan const plan = plan_of(args, make_plan, gpu ? &device : nullptr);
  return py::make_tuple(plan.kernels, plan.kernel, plan.tile_q, plan.tile_kv, plan.splits,
                        plan.workspace_bytes, plan.dbias_kernel);
}

py::tuple plan_forward(py::tuple const& problem, int32_t kernels, Gpu const& gpu) {
  try {
    return plan_for(to_planned_args(problem, kernels), fae_forward_plan, gpu);
  } catch (py::error_already_set const& error) {
    if (!quantizes(problem) || !error.matches(PyExc_NotImplementedError)) throw;
    PyErr_Format(
        PyExc_NotImplementedError,
        "fp8 is True, but the quantised call cannot run here. Pass fp8=False. The reason: %s",
        fae_last_error());
    throw py::error_already_set();
  }
}

py::tuple plan_backward(py::tuple const& problem, int32_t kernels, bool deterministic,
                        Gpu const& gpu) {
  fae_forward_args const forward = to_planned_args(problem, kernels);
  fae_backward_args args = FAE_BACKWARD_ARGS_INIT;
  args.forward = &forward;
  args.dout = forward.out;
  set_unallocated_gradients(args);
  if (!problem.attr("needs_dbias").cast<bool>()) args.dbias = FAE_TENSOR_INIT;
  args.deterministic = deterministic;
  return plan_for(args, fae_backward_plan, gpu);
}

// `results` are q, k and v, then their descales, then the score offsets or None.
void quantize(py::tuple const& problem, int32_t kernels, std::array<py::handle, 7> const& results,
              int32_t hadamard_channels, uint64_t seed, py::handle error_word,
              py::handle empty_strided) {
  DeviceGuard const gpu(problem[0]);
  if (quantizes(problem)) plan_forward(problem, kernels, {});  // refuses before any launch
  fae_forward_args const inputs = attention_of(problem, kernels, error_word, gpu);
  fae_quantize_args args = FAE_QUANTIZE_ARGS_INIT;
  args.q = inputs.q;
  args.k = inputs.k;
  args.v = inputs.v;
  args.q_out = to_tensor(results[0], "q_out");
  args.k_out = to_tensor(results[1], "k_out");
  args.v_out = to_tensor(results[2], "v_out");
  args.q_descale = to_tensor(results[3], "q_descale");
  args.k_descale = to_tensor(results[4], "k_descale");
  args.v_descale = to_tensor(results[5], "v_descale");
  args.score_offsets = to_tensor(results[6], "score_offsets");
  args.cu_seqlens_q = inputs.cu_seqlens_q;
  args.cu_seqlens_k = inputs.cu_seqlens_k;
  args.seqused_q = inputs.seqused_q;
  args.seqused_k = inputs.seqused_k;
  args.seed = seed;
  args.hadamard_channels = hadamard_channels;
  args.error_word = inputs.error_word;
  size_t workspace_bytes = 0;
  check(fae_quantize_fp8_workspace(&args, &workspace_bytes));
  run(args, workspace_bytes, fae_quantize_fp8, empty_strided, gpu);
}

void pack_mask(py::handle mask, py::handle blocks, py::handle patterns) {
  DeviceGuard const gpu(mask);
  fae_pack_mask_args args = FAE_PACK_MASK_ARGS_INIT;
  args.mask = to_tensor(mask, "mask");
  args.blocks = to_tensor(blocks, "blocks");
  args.patterns = to_tensor(patterns, "patterns");
  run_without_workspace(args, fae_pack_mask, gpu);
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
  module.def("use_problem_fields", use_problem_fields);
  module.def("forward", forward);
  module.def("append_and_forward", append_and_forward);
  module.def("write_kv", write_kv);
  module.def("merge", merge);
  module.def("backward", backward);
  module.def("quantize", quantize);
  module.def("pack_mask", pack_mask);
  module.def("overlaps", overlaps);
  module.def("plan_forward", plan_forward);
  module.def("plan_backward", plan_backward);
  module.def("kernel_names", kernel_names);
  module.def("index_error_message", fae_index_error_message);
  module.def("version", fae_version);
}
