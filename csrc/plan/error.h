// Inside the library an error is a Failure, thrown before any launch. The entry points turn it into
// a status and a message.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdarg>
#include <cstdio>

#include "flashattn_ext.h"

namespace fae {

struct Failure {
  fae_status status;
  char message[512];
};

[[noreturn, gnu::format(printf, 2, 3)]] inline void fail(fae_status status, char const* format,
                                                         ...) {
  Failure failure = {status, {}};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(failure.message, sizeof(failure.message), format, arguments);
  va_end(arguments);
  throw failure;
}

inline void check_cuda(cudaError_t error, char const* doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // so that this error is not reported again by the next call
  fail(FAE_CUDA_ERROR, "CUDA failed to %s: %s (%s).", doing, cudaGetErrorString(error),
       cudaGetErrorName(error));
}

}  // namespace fae
