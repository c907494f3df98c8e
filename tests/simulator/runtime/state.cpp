// The runtime's state and errors, and the functions through which Python controls it.
#include "runtime/state.h"

#include <utility>

#include "machine/global_memory.h"

namespace sim {

State& state() {
  static State state;
  return state;
}

cudaError_t note_error(cudaError_t error) { return state().last_error = error; }

cudaError_t guarded(cudaError_t error, std::function<void()> const& work) {
  std::lock_guard const lock(state().mutex);
  std::string message;
  try {
    work();
    return cudaSuccess;
  } catch (Fault const& fault) {
    message = fault.message;
  } catch (std::exception const& failure) {
    message = text("the simulator failed: %s", failure.what());
  }
  if (state().prints_faults) std::fprintf(stderr, "simulator: %s\n", message.c_str());
  if (state().fault.empty()) state().fault = message;
  return note_error(error);
}

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(state().last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return state().last_error; }

char const* cudaGetErrorName(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "cudaSuccess";
    case cudaErrorInvalidValue:
      return "cudaErrorInvalidValue";
    case cudaErrorLaunchFailure:
      return "cudaErrorLaunchFailure";
    default:
      return "cudaErrorUnknown";
  }
}

char const* cudaGetErrorString(cudaError_t error) {
  return error == cudaSuccess ? "no error" : "the simulator refused the call or found a fault";
}

void simulator_configure(int capability, int sm_count, u64 seed, u64 instruction_limit) {
  state().settings = {capability, sm_count, seed, instruction_limit};
  state().prints_faults = false;
}

void simulator_lend(u64 begin, u64 bytes) { global_memory().lend(begin, bytes); }
void simulator_end_loans() { global_memory().end_loans(); }

char const* simulator_take_fault() {
  static std::string taken;
  taken = std::exchange(state().fault, "");
  state().last_error = cudaSuccess;
  return taken.c_str();
}

// The library's launchers each ask for their kernel when they are first called.
void* (*simulator_find_launcher)(char const* build, char const* kernel, char const* symbol);

}  // extern "C"
