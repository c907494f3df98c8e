/* For C99 callers of the library, whose functions return the line of a failed check, or 0. */
#ifndef C_API_H
#define C_API_H

#include <stddef.h>
#include <string.h>

#include "flashattn_ext.h"

#define CHECK(condition) \
  if (!(condition)) return __LINE__

static const fae_device kHopper = {sizeof(fae_device), 90, 132, "Test GPU"};

static inline int fails(fae_status status, fae_status wanted, const char* words) {
  return status == wanted && strstr(fae_last_error(), words) != NULL;
}

static inline fae_tensor contiguous(int dtype, int ndim, const int64_t* sizes) {
  fae_tensor tensor = FAE_TENSOR_INIT;
  int64_t stride = 1;
  tensor.dtype = dtype;
  tensor.ndim = ndim;
  for (int axis = ndim - 1; axis >= 0; stride *= sizes[axis--]) {
    tensor.sizes[axis] = sizes[axis];
    tensor.strides[axis] = stride;
  }
  return tensor;
}

#endif
