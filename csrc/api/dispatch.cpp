#include "api/dispatch.h"

#include <algorithm>
#include <string>

#include "api/failure.h"

namespace fae {
namespace {

constexpr int kSmallSmemKb = 99;

// The most shared memory that one block may use.
int smem_kb(int capability) {
  if (capability == 80 || capability == 87) return 163;
  if (90 <= capability && capability < 120) return 227;
  return kSmallSmemKb;
}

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

}  // namespace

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
    fail(FAE_UNSUPPORTED,
         "%s cannot run the sm90 kernels, which need 9.0. Unset FLASHATTN_EXT_KERNELS, or from C, "
         "set kernels to FAE_KERNELS_AUTO.",
         title(device).c_str());
  }
  if (wanted == FAE_KERNELS_AUTO) wanted = is_hopper ? FAE_KERNELS_SM90 : FAE_KERNELS_SM80;
  return smem_kb(device.capability) == kSmallSmemKb ? FAE_KERNELS_SM80_99K : wanted;
}

Kernel const& choose_kernel(Device const& device, fae_kernels family,
                            KernelRequest const& request) {
  Arch const arch = family == FAE_KERNELS_SM90 ? Arch::sm90 : Arch::sm80;
  int const offered_kb = family == FAE_KERNELS_SM80_99K ? kSmallSmemKb : smem_kb(device.capability);
  for (Kernel const& kernel : compiled_kernels()) {
    if (kernel.arch == arch && kernel.pass == request.pass && kernel.dtype == request.dtype &&
        kernel.path == request.path && kernel.head_dim >= request.head_dim &&
        kernel.head_dim_v >= request.head_dim_v && kernel.smem_kb <= offered_kb &&
        kernel.min_rows <= request.rows) {
      return kernel;
    }
  }
  fail(FAE_UNSUPPORTED,
       "This build has no %s %s %s %s kernel for head sizes %d and %d. Reinstall without "
       "FLASHATTN_EXT_ROWS.",
       arch == Arch::sm90 ? "sm90" : "sm80", request.pass == Pass::forward ? "forward" : "backward",
       request.dtype == DType::fp16 ? "fp16" : "bf16",
       request.path == Path::plain ? "plain" : "general", request.head_dim, request.head_dim_v);
}

}  // namespace fae
