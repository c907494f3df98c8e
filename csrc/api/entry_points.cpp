// The functions of flashattn_ext.h. A call is read, checked, described, planned and launched.
#include <algorithm>
#include <cstring>

#include "api/call.h"
#include "api/plan.h"
#include "api/validate.h"
#include "common/passes.h"
#include "flashattn_ext.h"

namespace fae {
namespace {

Problem<InferenceParams> read(fae_forward_args const* given, Pointers pointers) {
  auto const args = read_struct<fae_forward_args>(given, FAE_FORWARD_ARGS_INIT, "args");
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

void launch_scheduled(Kernel const* kernel, InferenceParams const& params, cudaStream_t stream) {
  if (kernel && params.schedule.ragged)
    check_cuda(launch_prepare(params, stream), "launch the prepare kernel");
  if (params.schedule.max_items > 0) {
    check_cuda(kernel->launch_forward(params, stream), "launch the forward kernel");
  }
}

void launch(InferenceParams const& params, Plan const& plan, cudaStream_t stream) {
  if (plan.lse_kernel) {
    InferenceParams for_lse = params, for_out = params;
    for_lse.schedule = plan.lse_schedule;
    for_out.lse = {};
    launch_scheduled(plan.lse_kernel, for_lse, stream);
    launch_scheduled(plan.kernel, for_out, stream);
  } else {
    launch_scheduled(plan.kernel, params, stream);
  }
  if (plan.decode_kernel) {
    check_cuda(plan.decode_kernel->launch_forward(params, stream), "launch the decode kernel");
    check_cuda(launch_join(params, stream), "launch the join kernel");
  }
}

void launch(BackwardParams const& params, Plan const& plan, cudaStream_t stream) {
  if (params.schedule.ragged)
    check_cuda(launch_prepare(params, stream), "launch the prepare kernel");
  check_cuda(launch_backward_start(params, stream), "launch the first backward pass");
  if (params.schedule.max_items > 0) {
    check_cuda(plan.kernel->launch_backward(params, stream), "launch the backward kernel");
  }
  check_cuda(launch_backward_finish(params, stream), "launch the last backward pass");
}

template <class Args>
fae_status run(Args const* args, void* workspace, size_t bytes, cudaStream_t stream) {
  return guarded([&] {
    auto problem = read(args, Pointers::check);
    Plan const chosen = plan(problem, current_device(), workspace);
    check_workspace(workspace, bytes, chosen.workspace_bytes);
    check_memory(args, workspace, chosen.workspace_bytes);
    launch(problem.params, chosen, stream);
  });
}

template <class Args>
fae_status query_workspace(Args const* args, size_t* bytes) {
  return guarded([&] {
    auto problem = read(args, Pointers::ignore);
    not_null(bytes, "bytes") = plan(problem, current_device(), nullptr).workspace_bound;
  });
}

template <class Args>
fae_status query_plan(Args const* args, fae_device const* device, fae_plan* result) {
  return guarded([&] {
    size_t const size = read_struct<fae_plan>(result, FAE_PLAN_INIT, "plan").struct_size;
    auto problem = read(args, Pointers::ignore);
    Plan const chosen = plan(problem, read(device), nullptr);
    Kernel const& kernel = chosen.kernel ? *chosen.kernel : *chosen.decode_kernel;
    fae_plan const report = {.struct_size = size,
                             .kernel = kernel.name,
                             .kernels = chosen.family,
                             .tile_q = kernel.tile_q,
                             .tile_kv = kernel.tile_kv,
                             .splits = chosen.splits,
                             .workspace_bytes = chosen.workspace_bytes};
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
  auto const kernels = fae::compiled_kernels();
  return 0 <= index && index < std::ssize(kernels) ? kernels[index].name : nullptr;
}

char const* fae_last_error() { return fae::last_error; }

char const* fae_index_error_message(int32_t error) {
  switch (error) {
    case FAE_INDEX_OK:
      return "No index error.";
    case FAE_BAD_CU_SEQLENS_Q:
      return "cu_seqlens_q held an offset that was negative, fell, or lay past the end of q, so "
             "that call's results are NaN. Give offsets that rise from 0 to at most q's length.";
    case FAE_BAD_CU_SEQLENS_K:
      return "cu_seqlens_k held an offset that was negative, fell, or lay past the end of k, so "
             "that call's results are NaN. Give offsets that rise from 0 to at most k's length.";
    case FAE_BAD_SEQUSED_Q:
      return "seqused_q held a count that was negative or longer than its sequence, so that "
             "sequence's results are NaN. Give counts from 0 to each sequence's length.";
    case FAE_BAD_SEQUSED_K:
      return "seqused_k or cache_seqlens held a count that was negative or longer than its "
             "sequence "
             "or cache, so that sequence's results are NaN. Give counts from 0 to that length.";
    case FAE_BAD_BLOCK_TABLE:
      return "block_table held a page that the cache does not have, in an entry that was used. "
             "Nothing "
             "was written there, and rows that see it are NaN. Give pages from 0 to the last of "
             "k_cache.";
    case FAE_BAD_CACHE_BATCH_IDX:
      return "cache_batch_idx held a row that the cache does not have. Nothing was written for "
             "that "
             "sequence, and its results are NaN. Give rows from 0 to the last of k_cache.";
    case FAE_BAD_CACHE_LEFTPAD:
      return "cache_leftpad held a slot that was negative or past cache_seqlens, so that "
             "sequence's "
             "results are NaN. Give slots from 0 to where each cache ends.";
    case FAE_CACHE_IS_FULL:
      return "cache_seqlens left no room for the new tokens of a sequence. None of them was "
             "written, and "
             "its results are NaN. Give it a longer cache, or more pages in block_table.";
    case FAE_ROTARY_IS_SHORT:
      return "rotary_cos ended before a position that cache_seqlens called for. Nothing was "
             "written for "
             "that sequence, and its results are NaN. Give tables with a row for every position.";
    case FAE_DESCALE_IS_SHORT:
      return "q_descale, k_descale or v_descale had too few blocks for a sequence, whose results "
             "are "
             "NaN. Give one for every 128 tokens of the longest sequence.";
    default:
      return "The error word holds a value that no kernel writes. Zero it before the first call.";
  }
}

int fae_version() { return FAE_VERSION; }
