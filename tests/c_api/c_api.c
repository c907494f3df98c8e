/* The forward and backward passes, from a C99 caller. */
#include "c_api.h"

static fae_forward_args forward_call(int batch, int tokens, int heads, int kv_heads) {
  fae_forward_args args = FAE_FORWARD_ARGS_INIT;
  args.q = args.out = contiguous(FAE_BFLOAT16, 4, (int64_t[]){batch, tokens, heads, 64});
  args.k = args.v = contiguous(FAE_BFLOAT16, 4, (int64_t[]){batch, tokens, kv_heads, 64});
  args.lse = contiguous(FAE_FLOAT32, 3, (int64_t[]){batch, heads, tokens});
  args.causal = 1;
  return args;
}

static fae_backward_args backward_call(const fae_forward_args* forward) {
  fae_backward_args args = FAE_BACKWARD_ARGS_INIT;
  args.forward = forward;
  args.dout = args.dq = forward->q;
  args.dk = args.dv = forward->k;
  return args;
}

int plans_need_no_memory_and_no_gpu(void) {
  fae_forward_args forward = forward_call(2, 900, 8, 2);
  fae_backward_args backward = backward_call(&forward);
  fae_plan plan = FAE_PLAN_INIT;
  CHECK(fae_version() == FAE_VERSION);
  CHECK(fae_forward_plan(&forward, &kHopper, &plan) == FAE_OK);
  CHECK(plan.kernels == FAE_KERNELS_SM90 && strstr(plan.kernel, "sm90_forward_d64"));
  CHECK(fae_backward_plan(&backward, &kHopper, &plan) == FAE_OK);
  CHECK(plan.workspace_bytes >= 2 * 900 * 8 * 64 * sizeof(float));
  return 0;
}

int older_structs_take_defaults_and_newer_ones_are_refused(void) {
  fae_forward_args args = forward_call(2, 900, 8, 2);
  fae_plan plan = FAE_PLAN_INIT;
  args.softcap = -1.0f;
  CHECK(fails(fae_forward_plan(&args, &kHopper, &plan), FAE_INVALID_ARGUMENT, "softcap is -1"));
  args.struct_size = offsetof(fae_forward_args, softcap);
  plan.struct_size = offsetof(fae_plan, splits);
  plan.splits = -7;
  CHECK(fae_forward_plan(&args, &kHopper, &plan) == FAE_OK);
  CHECK(strstr(plan.kernel, "plain") && plan.splits == -7);
  args.struct_size = sizeof(args) + 8;
  CHECK(fails(fae_forward_plan(&args, &kHopper, &plan), FAE_UNSUPPORTED, "struct_size"));
  args.struct_size = 0;
  CHECK(fails(fae_forward_plan(&args, &kHopper, &plan), FAE_INVALID_ARGUMENT, "INIT"));
  return 0;
}

/* The fae_forward_args of version 0.1.0 ends at max_seqlen_q. Whatever follows that field in the
 * caller's memory is not ours to read. */
int a_caller_of_version_0_1_0_still_works(void) {
  const size_t old_size = offsetof(fae_forward_args, max_seqlen_q) + sizeof(int32_t);
  fae_forward_args args = forward_call(2, 300, 8, 2);
  fae_backward_args backward = backward_call(&args);
  fae_plan expected = FAE_PLAN_INIT, plan = FAE_PLAN_INIT;
  CHECK(fae_forward_plan(&args, &kHopper, &expected) == FAE_OK);
  args.struct_size = old_size;
  memset((char*)&args + old_size, 0xab, sizeof args - old_size);
  CHECK(fae_forward_plan(&args, &kHopper, &plan) == FAE_OK);
  CHECK(plan.kernel == expected.kernel && plan.workspace_bytes == expected.workspace_bytes);
  CHECK(fae_backward_plan(&backward, &kHopper, &plan) == FAE_OK);
  return 0;
}

int bad_arguments_get_a_status_and_a_message(void) {
  const fae_forward_args good = forward_call(2, 300, 8, 2);
  const fae_device turing = {sizeof(fae_device), 75, 40, "Old GPU"};
  fae_forward_args args = good;
  fae_backward_args backward = backward_call(&good);
  fae_plan plan = FAE_PLAN_INIT;
  CHECK(fails(fae_forward(NULL, NULL, 0, NULL), FAE_INVALID_ARGUMENT, "args is NULL"));
  CHECK(fails(fae_forward(&good, NULL, 0, NULL), FAE_INVALID_ARGUMENT, "its data is NULL"));
  CHECK(fails(fae_forward_plan(&good, &kHopper, NULL), FAE_INVALID_ARGUMENT, "plan is NULL"));
  CHECK(fails(fae_forward_plan(&good, &turing, &plan), FAE_UNSUPPORTED,
              "Old GPU (compute capability 7.5)"));
  args.q.data = (void*)(uintptr_t)0x1002;
  CHECK(fails(fae_forward(&args, NULL, 0, NULL), FAE_INVALID_ARGUMENT, "q starts at address"));
  args.k.strides[1] += 4;
  CHECK(fails(fae_forward_plan(&args, &kHopper, &plan), FAE_INVALID_ARGUMENT, "k has stride 132"));
  args = good;
  args.out.strides[0] = 0;
  CHECK(fails(fae_forward_plan(&args, &kHopper, &plan), FAE_INVALID_ARGUMENT, "out has stride 0"));
  args = good;
  args.max_seqlen_k = -1;
  CHECK(
      fails(fae_forward_plan(&args, &kHopper, &plan), FAE_INVALID_ARGUMENT, "max_seqlen_k is -1"));
  args = good;
  args.reserved = 1;
  CHECK(fails(fae_forward_plan(&args, &kHopper, &plan), FAE_INVALID_ARGUMENT, "reserved is 1"));
  backward.dk.sizes[2] = 8;
  CHECK(fails(fae_backward_plan(&backward, &kHopper, &plan), FAE_INVALID_ARGUMENT,
              "dk has shape (2, 300, 8, 64)"));
  backward.forward = NULL;
  CHECK(fails(fae_backward_plan(&backward, &kHopper, &plan), FAE_INVALID_ARGUMENT,
              "args->forward is NULL"));
  return 0;
}

/* Needs a GPU. */
int a_workspace_query_covers_smaller_calls(void) {
  for (int most_tokens = 512; most_tokens <= 8192; most_tokens *= 2) {
    fae_forward_args largest = forward_call(2, most_tokens, 20, 4);
    fae_backward_args largest_backward = backward_call(&largest);
    size_t forward_bytes, backward_bytes;
    CHECK(fae_forward_workspace(&largest, &forward_bytes) == FAE_OK);
    CHECK(fae_backward_workspace(&largest_backward, &backward_bytes) == FAE_OK);
    for (int tokens = most_tokens; tokens >= 0; tokens -= tokens % 64 == 0 ? 1 : 63) {
      for (int batch = 1; batch <= 2; ++batch) {
        fae_forward_args forward = forward_call(batch, tokens, 20, 4);
        fae_backward_args backward = backward_call(&forward);
        fae_plan plan = FAE_PLAN_INIT;
        CHECK(fae_forward_plan(&forward, NULL, &plan) == FAE_OK);
        CHECK(plan.workspace_bytes <= forward_bytes);
        CHECK(fae_backward_plan(&backward, NULL, &plan) == FAE_OK);
        CHECK(plan.workspace_bytes <= backward_bytes);
      }
    }
  }
  return 0;
}

/* Needs a GPU. The check comes before any launch, so the addresses are never used. */
int too_small_a_workspace_is_refused(void) {
  fae_forward_args forward = forward_call(2, 300, 8, 2);
  fae_backward_args backward;
  void* const somewhere = (void*)(uintptr_t)0x1000;
  forward.q.data = forward.k.data = forward.v.data = forward.out.data = forward.lse.data =
      somewhere;
  backward = backward_call(&forward);
  CHECK(fails(fae_backward(&backward, somewhere, 100, NULL), FAE_WORKSPACE_TOO_SMALL,
              "workspace has 100 bytes"));
  return 0;
}
