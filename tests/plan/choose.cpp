// Asks dispatch for a kernel, and prints its name or the reason for a refusal.
// Usage: choose <capability> <family> <task> <dtype> <head_dim> <head_dim_v> <feature>...
// Enums are given by their numbers.
#include <cstdio>
#include <cstdlib>

#include "plan/dispatch.h"
#include "plan/error.h"

int main(int count, char** words) {
  using namespace fae;
  auto const number = [&](int index) { return std::atoi(words[index]); };
  Device const device = {.capability = number(1), .sm_count = 132, .name = "The GPU"};
  KernelRequest request = {.task = Task(number(3)),
                           .dtype = DType(number(4)),
                           .head_dim = number(5),
                           .head_dim_v = number(6)};
  for (int index = 7; index < count; ++index) request.features.add_if(true, Feature(number(index)));
  try {
    std::puts(choose_kernel(device, fae_kernels(number(2)), request).name);
  } catch (Failure const& failure) {
    std::printf("refused: %s\n", failure.message);
  }
}
