// fae_forward and fae_backward, with their queries. A call goes through five steps: its struct is
// read (call.h), validated (validate.h), described in the kernels' terms (describe.h), planned
// (plan/plan.h) and launched. A query stops before the launch.
#include <algorithm>
#include <cstring>

#include "api/call.h"
#include "api/describe.h"
#include "api/mla_arguments.h"
#include "api/validate.h"
#include "common/params/auxiliary.h"
#include "flashattn_ext.h"
#include "plan/plan.h"

namespace fae {
namespace {

Problem<InferenceParams> read(fae_forward_args const* given, Pointers pointers) {
  auto const args =
      with_rotary_parts(read_struct<fae_forward_args>(given, FAE_FORWARD_ARGS_INIT, "args"));
  validate(args, pointers);
  return describe(args);
}

Problem<BackwardParams> read(fae_backward_args const* given, Pointers pointers) {
  auto const args = read_struct<fae_backward_args>(given, FAE_BACKWARD_ARGS_INIT, "args");
  auto const forward =
      read_struct<fae_forward_args>(args.forward, FAE_FORWARD_ARGS_INIT, "args->forward");
  validate(forward, args, pointers);
  return describe(forward, args);
}

Device read(fae_device const* given) {
  if (!given) return current_device();
  auto const device = read_struct<fae_device>(given, FAE_DEVICE_INIT, "device");
  if (device.sm_count < 1 || device.sm_count > 65536) {
    fail(FAE_INVALID_ARGUMENT, "device has sm_count %d. Give its number of multiprocessors.",
         device.sm_count);
  }
  return {device.compute_capability, device.sm_count, device.name ? device.name : "This GPU"};
}

void launch_for_mask(ForwardParams const& params, PackMaskParams const& bool_mask,
                     cudaStream_t stream) {
  if (bool_mask.blocks) check_cuda(launch_pack_mask(bool_mask, stream), "pack attn_mask");
  if (params.block_mask.ranges)
    check_cuda(launch_summarize_ranges(params, stream), "summarize the ranges of attn_mask");
  if (params.tile_lists.groups) check_cuda(launch_list_tiles(params, stream), "list the tiles");
}

// The kernels that write what a main kernel reads, as far as the call needs them.
template <class Params>
void launch_preparation(Params const& params, PackMaskParams const& bool_mask,
                        cudaStream_t stream) {
  if (params.schedule.varlen)
    check_cuda(launch_prepare(params, stream), "launch the prepare kernel");
  launch_for_mask(params, bool_mask, stream);
}

// This must end before the FP8 kernel starts, since their splits share one set of partial states.
void launch_lse_pass(Kernel const& kernel, InferenceParams const& params, cudaStream_t stream) {
  check_cuda(kernel.launch_forward(params, stream), "launch the lse kernel");
  if (params.split_kv.is_on()) {
    check_cuda(launch_combine_lse(params, stream), "launch the kernel that combines the lse");
  }
}

void launch(Problem<InferenceParams> const& problem, Plan const& plan, cudaStream_t stream) {
  InferenceParams const& params = problem.params;
  // There is no `kernel`, and the schedule is empty, if the decode kernel takes every sequence.
  if (plan.kernel) launch_preparation(params, problem.bool_mask, stream);
  if (params.schedule.max_work_tiles > 0) {
    if (plan.lse_kernel) launch_lse_pass(*plan.lse_kernel, params, stream);
    check_cuda(plan.kernel->launch_forward(params, stream), "launch the forward kernel");
  }
  if (params.short_schedule.checks_after) {
    check_cuda(launch_check_and_fill(params, stream), "launch the kernel that fills the padding");
  }
  if (plan.decode_kernel) {
    check_cuda(plan.decode_kernel->launch_forward(params, stream), "launch the decode kernel");
    check_cuda(launch_combine(params, stream), "launch the combine kernel");
  }
  if (params.split_kv.is_on()) {
    check_cuda(launch_combine_splits(params, stream), "launch the kernel that combines splits");
  }
}

void launch(Problem<BackwardParams> const& problem, Plan const& plan, cudaStream_t stream) {
  BackwardParams const& params = problem.params;
  bool const is_short = plan.kernel->task == Task::short_backward;
  if (is_short) {
    launch_for_mask(params, problem.bool_mask, stream);
  } else {
    launch_preparation(params, problem.bool_mask, stream);
    check_cuda(launch_backward_preprocess(params, stream), "launch the backward preprocess kernel");
  }
  if (params.schedule.max_work_tiles > 0) {
    check_cuda(plan.kernel->launch_backward(params, stream), "launch the backward kernel");
  }
  auto const postprocess = is_short ? launch_short_postprocess : launch_backward_postprocess;
  check_cuda(postprocess(params, stream), "launch the backward postprocess kernel");
  if (plan.dbias_kernel) {
    check_cuda(plan.dbias_kernel->launch_backward(params, stream), "launch the dbias kernel");
    check_cuda(launch_sum_dbias(params, stream), "launch the kernel that sums dbias");
  }
}

template <class Args>
fae_status run(Args const* args, void* workspace, size_t bytes, cudaStream_t stream) {
  return guarded([&] {
    auto problem = read(args, Pointers::check);
    Plan const chosen = plan(problem, current_device(), workspace);
    check_workspace(workspace, bytes, chosen.workspace_bytes);
    check_memory(args, workspace, chosen.workspace_bytes);
    launch(problem, chosen, stream);
  });
}

template <class Args>
fae_status query_workspace(Args const* args, size_t* bytes) {
  return guarded([&] {
    auto problem = read(args, Pointers::ignore);
    // A smaller bias, or one at another address, may need the kernels that take any strides.
    problem.features.add_if(problem.needs(Feature::attn_bias), Feature::strided_bias);
    // A smaller call may not get the kernels for short sequences, which need the least workspace.
    // Naming the family rules them out.
    Device const device = current_device();
    problem.kernels = choose_family(device, problem.kernels);
    not_null(bytes, "bytes") = plan(problem, device, nullptr).workspace_bound;
  });
}

template <class Args>
fae_status query_plan(Args const* args, fae_device const* device, fae_plan* result) {
  return guarded([&] {
    size_t const size = read_struct<fae_plan>(result, FAE_PLAN_INIT, "plan").struct_size;
    auto problem = read(args, Pointers::ignore);
    Plan const chosen = plan(problem, read(device), nullptr);
    Kernel const& kernel = chosen.kernel ? *chosen.kernel : *chosen.decode_kernel;
    fae_plan const report = {
        .struct_size = size,
        .kernel = kernel.name,
        .kernels = chosen.family,
        .tile_q = kernel.tile_q,
        .tile_kv = kernel.tile_kv,
        .splits = chosen.splits,
        .workspace_bytes = chosen.workspace_bytes,
        .dbias_kernel = chosen.dbias_kernel ? chosen.dbias_kernel->name : nullptr};
    std::memcpy(result, &report, size);
  });
}

}  // namespace
}  // namespace fae

fae_status fae_forward(fae_forward_args const* args, void* workspace, size_t bytes,
                       fae_stream stream) {
  return fae::run(args, workspace, bytes, stream);
}

fae_status fae_backward(fae_backward_args const* args, void* workspace, size_t bytes,
                        fae_stream stream) {
  return fae::run(args, workspace, bytes, stream);
}

fae_status fae_forward_workspace(fae_forward_args const* args, size_t* bytes) {
  return fae::query_workspace(args, bytes);
}

fae_status fae_backward_workspace(fae_backward_args const* args, size_t* bytes) {
  return fae::query_workspace(args, bytes);
}

fae_status fae_forward_plan(fae_forward_args const* args, fae_device const* device,
                            fae_plan* plan) {
  return fae::query_plan(args, device, plan);
}

fae_status fae_backward_plan(fae_backward_args const* args, fae_device const* device,
                             fae_plan* plan) {
  return fae::query_plan(args, device, plan);
}

char const* fae_kernel_name(int index) {
  int compiled = 0;
  for (fae::Kernel const& kernel : fae::kernel_table()) {
    if (kernel.is_compiled() && compiled++ == index) return kernel.name;
  }
  return nullptr;
}

int fae_version() { return FAE_VERSION; }
