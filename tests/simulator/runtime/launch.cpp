// The kernels that nvcc's host code registers, and their launches.
#include <cxxabi.h>

#include <cstring>

#include "runtime/state.h"

namespace sim {
namespace {

constexpr u32 kDefaultSharedBytes = 48 * 1024;

struct Kernel {
  Module* module;
  char const* symbol;
  std::unique_ptr<Program> parsed;
  std::map<u64, u32> allowed_shared_bytes;  // by context

  std::string name() const {
    char* const demangled = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
    std::string const name = demangled ? demangled : symbol;
    std::free(demangled);
    return name;
  }

  Program const& program() {
    if (!parsed) {
      auto fresh = std::make_unique<Program>();
      parse_kernel(*module, symbol, *fresh);
      parsed = std::move(fresh);
    }
    return *parsed;
  }
};

std::map<void const*, Kernel>& kernels() {
  static std::map<void const*, Kernel> kernels;
  return kernels;
}

// Gives `work` the kernel behind a host function, and puts its name on any fault.
void with_kernel(void const* function, std::function<void(Kernel&)> const& work) {
  auto const found = kernels().find(function);
  if (found == kernels().end()) SIM_FAIL("%p is not a kernel", function);
  try {
    work(found->second);
  } catch (Fault const& fault) {
    throw Fault{fault.message + "\n  of " + found->second.name()};
  }
}

void check_shape(Kernel& kernel, Shape const& shape) {
  Program const& program = kernel.program();
  u64 const threads = shape.threads.volume();
  if (threads == 0 || threads > u64(program.max_threads) || shape.threads[2] > 64) {
    SIM_FAIL("a launch with %lu threads per block, where %d is the most", threads,
             program.max_threads);
  }
  auto const [x, y, z] = std::array<u32, 3>(shape.blocks);
  if (!shape.blocks.volume() || x > INT32_MAX || y > UINT16_MAX || z > UINT16_MAX) {
    SIM_FAIL("a launch with a grid of (%u, %u, %u) blocks", x, y, z);
  }
  for (int axis = 0; axis < 3; ++axis) {
    if (!shape.cluster.volume() || shape.cluster.volume() > 8 ||
        shape.blocks[axis] % shape.cluster[axis]) {
      SIM_FAIL("clusters of %lu blocks do not fit the grid", shape.cluster.volume());
    }
  }
  auto const asked = kernel.allowed_shared_bytes.find(state().context);
  u32 const allowed = asked != kernel.allowed_shared_bytes.end()
                          ? asked->second
                          : kDefaultSharedBytes - program.static_shared_bytes;
  if (shape.dynamic_shared_bytes > allowed) {
    SIM_FAIL("a launch with %u bytes of dynamic shared memory, where %u are allowed",
             shape.dynamic_shared_bytes, allowed);
  }
}

Shape shape_of(cudaLaunchConfig_t const& config) {
  auto const dimensions = [](auto const& d) { return Dim3{{d.x, d.y, d.z}}; };
  Shape shape = {dimensions(config.gridDim), dimensions(config.blockDim)};
  shape.dynamic_shared_bytes = config.dynamicSmemBytes;
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    auto const& value = config.attrs[i].val;
    if (config.attrs[i].id == cudaLaunchAttributeClusterDimension) {
      shape.cluster = dimensions(value.clusterDim);
    } else if (config.attrs[i].id == cudaLaunchAttributeProgrammaticStreamSerialization) {
      shape.overlaps_earlier_kernel = value.programmaticStreamSerializationAllowed;
    } else {
      SIM_FAIL("launch attribute %d is not simulated", config.attrs[i].id);
    }
  }
  return shape;
}

void run(Kernel& kernel, Shape const& shape, std::vector<std::string> const& arguments) {
  Program const& program = kernel.program();
  for (size_t i = 0; i < arguments.size(); ++i) {
    arguments[i].copy(reinterpret_cast<char*>(program.parameters[i].address), arguments[i].size());
  }
  Settings const settings = state().settings;
  ++state().settings.seed;  // so that a repeated call meets another timing
  Grid(program, shape, settings).run();
}

// An uncompressed fat binary: a header with its own size and the rest's, then text among the rest.
std::string_view ptx_in(void const* wrapper) {
  struct Header {
    u32 magic;
    u16 version, header_bytes;
    u64 bytes;
  };
  auto const header = static_cast<Header const* const*>(wrapper)[1];
  std::string_view const all(reinterpret_cast<char const*>(header) + header->header_bytes,
                             header->bytes);
  size_t const version = all.find(".version");
  if (version == all.npos) return {};
  size_t const start = all.rfind('\0', version) + 1;
  return all.substr(start, all.find('\0', version) - start);
}

thread_local cudaLaunchConfig_t pushed_config;

}  // namespace
}  // namespace sim

using namespace sim;

extern "C" {

void* __cudaRegisterFatBinary(void* wrapper) { return new Module{ptx_in(wrapper)}; }
void __cudaRegisterFatBinaryEnd(void*) {}
void __cudaUnregisterFatBinary(void*) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void*) { return 1; }

void __cudaRegisterFunction(Module* module, void const* function, char const*, char const* symbol) {
  kernels()[function] = {module, symbol};
}

cudaError_t cudaFuncSetAttribute(void const* function, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  return guarded(cudaErrorInvalidValue, [&] {
    with_kernel(function, [&](Kernel& kernel) {
      if (u64(value) + kernel.program().static_shared_bytes > kMaxSharedBytesPerBlock) {
        SIM_FAIL("%d bytes of dynamic shared memory are more than a block can have", value);
      }
      kernel.allowed_shared_bytes[state().context] = value;
    });
  });
}

cudaError_t cudaLaunchKernelExC(cudaLaunchConfig_t const* config, void const* function,
                                void** pointers) {
  Shape shape;
  std::vector<std::string> arguments;
  cudaError_t const error = guarded(cudaErrorInvalidValue, [&] {
    with_kernel(function, [&](Kernel& kernel) {
      shape = shape_of(*config);
      if (int const blocks = kernel.program().required_cluster_blocks) shape.cluster[0] = blocks;
      check_shape(kernel, shape);
      for (Variable const& parameter : kernel.program().parameters) {
        arguments.emplace_back(static_cast<char const*>(*pointers++), parameter.bytes);
      }
    });
  });
  if (error) return error;
  return enqueue(config->stream, [=] {
    with_kernel(function, [&](Kernel& kernel) { run(kernel, shape, arguments); });
  });
}

cudaError_t cudaLaunchKernel(void const* function, dim3 blocks, dim3 threads, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  cudaLaunchConfig_t const config = {blocks, threads, shared_bytes, stream};
  return cudaLaunchKernelExC(&config, function, arguments);
}

// What `kernel<<<...>>>()` turns into.

unsigned __cudaPushCallConfiguration(dim3 blocks, dim3 threads, size_t bytes, cudaStream_t stream) {
  pushed_config = {blocks, threads, bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* blocks, dim3* threads, size_t* bytes,
                                       cudaStream_t* stream) {
  *blocks = pushed_config.gridDim;
  *threads = pushed_config.blockDim;
  *bytes = pushed_config.dynamicSmemBytes;
  *stream = pushed_config.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(void const** handle, void const* function) {
  *handle = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void const* handle, dim3 blocks, dim3 threads, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(handle, blocks, threads, arguments, shared_bytes, stream);
}

}  // extern "C"
