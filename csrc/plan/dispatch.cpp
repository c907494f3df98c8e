#include "plan/dispatch.h"

#include <algorithm>
#include <string>

#include "plan/error.h"

namespace fae {
namespace {

constexpr int kSmallSmemKb = 99;
constexpr char kLetUsChoose[] =
    "Unset FLASHATTN_EXT_KERNELS, or from C, set kernels to FAE_KERNELS_AUTO.";

std::string dotted(int capability) {
  return std::to_string(capability / 10) + "." + std::to_string(capability % 10);
}

std::string title(Device const& device) {
  std::string name = device.name ? device.name : "This GPU";
  int index;
  cudaDeviceProp properties;
  if (!device.name && cudaGetDevice(&index) == cudaSuccess &&
      cudaGetDeviceProperties(&properties, index) == cudaSuccess) {
    name = properties.name;
  }
  return name + " (compute capability " + dotted(device.capability) + ")";
}

// Machine code runs on later minor versions of its own major version, except to and from Jetson's.
bool is_built_for(int capability) {
  auto const is_jetson = [](int c) { return c == 87 || c == 101; };
  return std::ranges::any_of(compiled_capabilities(), [&](int built) {
    if (is_jetson(built) || is_jetson(capability)) return built == capability;
    return built / 10 == capability / 10 && built <= capability;
  });
}

void check_supported(Device const& device) {
  if (device.capability < 80) {
    fail(FAE_UNSUPPORTED,
         "%s is too old: the kernels need compute capability 8.0 (Ampere) or later. Use a newer "
         "GPU, or from Python, CPU tensors.",
         title(device).c_str());
  }
  if (is_built_for(device.capability)) return;
  std::string built;
  for (int capability : compiled_capabilities()) {
    built += (built.empty() ? "" : ", ") + dotted(capability);
  }
  fail(FAE_UNSUPPORTED,
       "%s was left out of this build, which is for %s. Reinstall with TORCH_CUDA_ARCH_LIST=%s.",
       title(device).c_str(), built.c_str(), dotted(device.capability).c_str());
}

void check_runs_sm100(Device const& device) {
  bool const is_built = std::ranges::any_of(
      compiled_kernels(), [](Kernel const& kernel) { return kernel.arch == Arch::sm100; });
  // Only the tests' build for Hopper, over a model of tcgen05, holds them without being for 10.x.
  bool const is_modelled = is_built && !is_built_for(100);
  bool const is_blackwell = device.capability / 10 == 10 && device.capability != 101;
  if (!is_blackwell && !is_modelled) {
    fail(FAE_UNSUPPORTED, "%s cannot run the sm100 kernels, which need 10.0 or 10.3. %s",
         title(device).c_str(), kLetUsChoose);
  }
  if (!is_built) {
    fail(FAE_UNSUPPORTED, "This build has no sm100 kernels, which need nvcc 12.9 or later. %s",
         kLetUsChoose);
  }
}

// The sm80 kernels take what a family's own cannot. Only they decode, and widen e4m3 keys.
Arch arch_for(fae_kernels family, KernelRequest const& request) {
  if (request.pass == Pass::decode || request.fp8_inputs == Fp8Inputs::kv) return Arch::sm80;
  if (family == FAE_KERNELS_SM90) return Arch::sm90;
  // Two tiles' O must fit in half of tensor memory.
  bool const fits = request.is_basic && request.head_dim <= 192 && request.head_dim_v <= 128;
  return family == FAE_KERNELS_SM100 && fits ? Arch::sm100 : Arch::sm80;
}

void check_takes_e4m3_queries(Device const& device, fae_kernels family, Arch arch, Pass pass) {
  constexpr char kRemedy[] = "Give 16-bit queries; k and v may stay e4m3.";
  if (family == FAE_KERNELS_SM100 && arch == Arch::sm80 && pass != Pass::decode) {
    fail(FAE_UNSUPPORTED,
         "q has dtype float8_e4m3fn, which the sm100 kernels take only with head sizes up to 192 "
         "for q and 128 for v, and without batch_invariant or a prefill over a KV cache. %s",
         kRemedy);
  }
  if (family != FAE_KERNELS_SM90 && family != FAE_KERNELS_SM100) {
    fail(FAE_UNSUPPORTED,
         "q has dtype float8_e4m3fn, which needs the sm90 or sm100 kernels, and %s runs the sm80 "
         "ones. %s",
         title(device).c_str(), kRemedy);
  }
}

}  // namespace

int smem_kb(int capability) {
  if (capability == 80 || capability == 87) return 163;
  if (90 <= capability && capability < 120) return 227;
  return kSmallSmemKb;
}

Device current_device() {
  int index;
  check_cuda(cudaGetDevice(&index), "find the current device");
  auto const attribute = [&](cudaDeviceAttr which) {
    int value;
    check_cuda(cudaDeviceGetAttribute(&value, which, index), "describe the current device");
    return value;
  };
  return {.capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                        attribute(cudaDevAttrComputeCapabilityMinor),
          .sm_count = attribute(cudaDevAttrMultiProcessorCount),
          .name = nullptr};
}

fae_kernels choose_family(Device const& device, fae_kernels wanted) {
  check_supported(device);
  bool const is_hopper = device.capability == 90;
  if (wanted == FAE_KERNELS_SM90 && !is_hopper) {
    fail(FAE_UNSUPPORTED, "%s cannot run the sm90 kernels, which need 9.0. %s",
         title(device).c_str(), kLetUsChoose);
  }
  if (wanted == FAE_KERNELS_SM100) check_runs_sm100(device);
  if (wanted == FAE_KERNELS_AUTO) wanted = is_hopper ? FAE_KERNELS_SM90 : FAE_KERNELS_SM80;
  return smem_kb(device.capability) == kSmallSmemKb ? FAE_KERNELS_SM80_99K : wanted;
}

Kernel const& choose_kernel(Device const& device, fae_kernels family,
                            KernelRequest const& request) {
  Arch const arch = arch_for(family, request);
  if (request.fp8_inputs == Fp8Inputs::qkv)
    check_takes_e4m3_queries(device, family, arch, request.pass);
  Pass const pass = arch == Arch::sm100 ? Pass::forward : request.pass;  // one kernel for all types
  // The decode kernel widens e4m3 queries itself.
  Fp8Inputs const fp8_inputs =
      pass == Pass::decode ? std::min(request.fp8_inputs, Fp8Inputs::kv) : request.fp8_inputs;
  int const offered_kb = family == FAE_KERNELS_SM80_99K ? kSmallSmemKb : smem_kb(device.capability);
  for (Kernel const& kernel : compiled_kernels()) {
    if (kernel.arch == arch && kernel.pass == pass && kernel.dtype == request.dtype &&
        kernel.fp8_inputs == fp8_inputs &&
        (kernel.path == request.path || kernel.path == Path::general) &&
        kernel.head_dim >= request.head_dim && kernel.head_dim_v >= request.head_dim_v &&
        kernel.smem_kb <= offered_kb && kernel.min_rows <= request.rows) {
      return kernel;
    }
  }
  constexpr char const* kArchNames[] = {"sm80", "sm90", "sm100"};
  constexpr char const* kPassNames[] = {"forward", "backward", "decode", "prefill", "fp8"};
  fail(FAE_UNSUPPORTED,
       "This build has no %s %s %s %s%s kernel for head sizes %d and %d. Reinstall without "
       "FLASHATTN_EXT_ROWS.",
       kArchNames[int(arch)], kPassNames[int(pass)], request.dtype == DType::fp16 ? "fp16" : "bf16",
       request.path == Path::plain ? "plain" : "general",
       fp8_inputs != Fp8Inputs::none ? " e4m3" : "", request.head_dim, request.head_dim_v);
}

}  // namespace fae
