#include "plan/dispatch.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "plan/error.h"

namespace fae {
namespace {

constexpr int kSmallSmemKb = 99;  // of FAE_KERNELS_SM80_99K
constexpr char const* kFamilyNames[] = {"auto", "sm80", "sm80-99k", "sm90", "sm100"};
constexpr char const* kTaskNames[] = {"forward", "backward",      "decode",
                                      "dbias",   "short_forward", "short_backward"};
constexpr char kLetUsChoose[] =
    "Unset FLASHATTN_EXT_KERNELS, or from C, set kernels to FAE_KERNELS_AUTO.";
constexpr char kUse16BitQueries[] = "Give 16-bit queries; k and v may stay e4m3.";

std::string dotted(int capability) {
  return std::to_string(capability / 10) + "." + std::to_string(capability % 10);
}

// The GPU as an error message names it.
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
  bool const is_built = std::ranges::any_of(kernel_table(), [](Kernel const& kernel) {
    return kernel.families == EnumSet{FAE_KERNELS_SM100} && kernel.is_compiled();
  });
  // Only the tests' build for Hopper, which emulates tcgen05, holds them without being for 10.x.
  bool const is_emulated = is_built && !is_built_for(100);
  bool const is_blackwell = device.capability / 10 == 10 && device.capability != 101;
  if (!is_blackwell && !is_emulated) {
    fail(FAE_UNSUPPORTED, "%s cannot run the sm100 kernels, which need 10.0 or 10.3. %s",
         title(device).c_str(), kLetUsChoose);
  }
  if (!is_built) {
    fail(FAE_UNSUPPORTED, "This build has no sm100 kernels, which need nvcc 12.9 or later. %s",
         kLetUsChoose);
  }
}

bool covers(Kernel const& kernel, KernelRequest const& request) {
  return kernel.task == request.task && kernel.features.covers(request.features) &&
         request.features.covers(kernel.needs) && kernel.head_dim >= request.head_dim &&
         kernel.head_dim_v >= request.head_dim_v && kernel.dtype == request.dtype &&
         kernel.min_rows <= request.rows && request.longest <= kernel.max_rows &&
         kernel.traits.covers(request.traits);
}

// What some kernels take between them. No single one need take all of it.
struct Offer {
  Features features;
  int head_dim = 0;
  int head_dim_v = 0;
};

// Of the family's kernels for a task that take the features `with`.
Offer offer_of(fae_kernels family, Task task, Features with = {}) {
  Offer offer;
  for (Kernel const& kernel : kernel_table()) {
    if (kernel.task != task || !kernel.families.has(family) || !kernel.features.covers(with)) {
      continue;
    }
    offer = {offer.features | kernel.features, std::max(offer.head_dim, kernel.head_dim),
             std::max(offer.head_dim_v, kernel.head_dim_v)};
  }
  return offer;
}

std::string names_of(Features features, char const* separator) {
  std::string names;
  for (int index = 0; index < int(Feature::count); ++index) {
    if (!features.has(Feature(index))) continue;
    names += (names.empty() ? "" : separator) + std::string(kFeatureNames[index]);
  }
  return names;
}

// Those that have a forward kernel for e4m3 queries.
EnumSet<fae_kernels> families_for_e4m3_queries() {
  static auto const families = [] {
    EnumSet<fae_kernels> found;
    for (Kernel const& kernel : kernel_table()) {
      if (kernel.task == Task::forward && kernel.features.has(Feature::e4m3_qkv)) {
        found = found | kernel.families;
      }
    }
    return found;
  }();
  return families;
}

// The decode kernel could widen e4m3 queries on any GPU. But a family that has no forward kernel
// for them refuses them all, so that whether a call runs does not depend on its number of queries.
void check_takes_e4m3_queries(Device const& device, fae_kernels family) {
  if (families_for_e4m3_queries().has(family)) return;
  std::string others;
  for (int other = 0; other < std::ssize(kFamilyNames); ++other) {
    if (!families_for_e4m3_queries().has(fae_kernels(other))) continue;
    others += (others.empty() ? "" : " or ") + std::string(kFamilyNames[other]);
  }
  fail(FAE_UNSUPPORTED,
       "q has dtype float8_e4m3fn, which needs the %s kernels, and %s runs the %s ones. %s",
       others.c_str(), title(device).c_str(), kFamilyNames[family], kUse16BitQueries);
}

// Says why no row of the table covers the request.
[[noreturn]] void refuse(fae_kernels family, KernelRequest const& request) {
  char const* const family_name = kFamilyNames[family];
  char const* const task_name = kTaskNames[int(request.task)];
  Features const undeclared = request.features - offer_of(family, request.task).features;
  if (!undeclared.empty()) {
    fail(FAE_UNSUPPORTED,
         "No %s kernel of the %s family takes %s. Leave that out, or from Python, set "
         "FLASHATTN_EXT_KERNELS=tiled.",
         task_name, family_name, names_of(undeclared, " or ").c_str());
  }
  if (request.features.has(Feature::e4m3_qkv)) {
    Offer const offer = offer_of(family, request.task, {Feature::e4m3_qkv});
    std::string const excess = names_of(request.features - offer.features, " or ");
    fail(FAE_UNSUPPORTED,
         "q has dtype float8_e4m3fn, which the %s %s kernels take only with head sizes up to %d "
         "for q and %d for v%s%s. %s",
         family_name, task_name, offer.head_dim, offer.head_dim_v,
         excess.empty() ? "" : ", and without ", excess.c_str(), kUse16BitQueries);
  }
  fail(FAE_UNSUPPORTED,
       "No %s kernel of the %s family takes head sizes %d and %d together with all of these: %s. "
       "Leave one out, or from Python, set FLASHATTN_EXT_KERNELS=tiled.",
       task_name, family_name, request.head_dim, request.head_dim_v,
       names_of(request.features, "; ").c_str());
}

// The first row that covers the request, or null. It may be one that the build left out.
Kernel const* first_kernel(Device const& device, fae_kernels family, KernelRequest const& request) {
  int const offered_kb = family == FAE_KERNELS_SM80_99K ? kSmallSmemKb : smem_kb(device.capability);
  // If the build left the first choice out, a later row of its section may stand in for it. One of
  // another section may not, since that would be a silent fallback to a slower kernel.
  Kernel const* left_out = nullptr;
  for (Kernel const& kernel : kernel_table()) {
    if (!kernel.families.has(family) || !covers(kernel, request) || kernel.smem_kb > offered_kb) {
      continue;
    }
    if (left_out && std::string_view(kernel.section) != left_out->section) break;
    if (kernel.is_compiled()) return &kernel;
    if (!left_out) left_out = &kernel;
  }
  return left_out;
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
    fail(FAE_UNSUPPORTED, "%s cannot run the sm90 kernels, which need 9.0. %s",
         title(device).c_str(), kLetUsChoose);
  }
  if (wanted == FAE_KERNELS_SM100) check_runs_sm100(device);
  if (wanted == FAE_KERNELS_AUTO || wanted == FAE_KERNELS_SHORT) {
    wanted = is_hopper ? FAE_KERNELS_SM90 : FAE_KERNELS_SM80;
  }
  return smem_kb(device.capability) == kSmallSmemKb ? FAE_KERNELS_SM80_99K : wanted;
}

Kernel const& choose_kernel(Device const& device, fae_kernels family,
                            KernelRequest const& request) {
  if (request.features.has(Feature::e4m3_qkv)) check_takes_e4m3_queries(device, family);
  Kernel const* const kernel = first_kernel(device, family, request);
  if (!kernel) refuse(family, request);
  if (kernel->is_compiled()) return *kernel;
  fail(FAE_UNSUPPORTED,
       "This build has no %s kernel for this call with head sizes %d and %d, such as %s. Reinstall "
       "without FLASHATTN_EXT_ROWS.",
       kernel->section, request.head_dim, request.head_dim_v, kernel->name);
}

Kernel const* find_kernel(Device const& device, fae_kernels family, KernelRequest const& request) {
  Kernel const* const kernel = first_kernel(device, family, request);
  return kernel && kernel->is_compiled() ? kernel : nullptr;
}

Features decode_features() {
  static Features const features = [] {
    Features found;
    for (Kernel const& kernel : kernel_table()) {
      if (kernel.task == Task::decode) found = found | kernel.features;
    }
    return found;
  }();
  return features;
}

}  // namespace fae
