// What every function of flashattn_ext.h shares: reading a struct of any version, and turning a
// Failure into a status.
#pragma once

#include <cstring>
#include <exception>

#include "plan/error.h"

namespace fae {

inline thread_local char last_error[sizeof(Failure::message)] = "";

// Runs the body of a C function, out of which no exception may pass.
template <class Body>
fae_status guarded(Body body) noexcept {
  try {
    body();
    return FAE_OK;
  } catch (Failure const& failure) {
    std::memcpy(last_error, failure.message, sizeof(last_error));
    return failure.status;
  } catch (std::exception const& error) {
    std::snprintf(last_error, sizeof(last_error), "The host failed: %s.", error.what());
    return FAE_CUDA_ERROR;
  }
}

template <class T>
T& not_null(T* pointer, char const* name) {
  if (!pointer) fail(FAE_INVALID_ARGUMENT, "%s is NULL. Give a pointer to one.", name);
  return *pointer;
}

// A struct from an older header ends early, and takes `defaults` from there on. One from a newer
// header may ask for something that this library would ignore, so it is refused.
template <class Struct>
Struct read_struct(Struct const* given, Struct defaults, char const* name) {
  size_t const size = not_null(given, name).struct_size;
  if (size <= sizeof(size_t)) {
    fail(FAE_INVALID_ARGUMENT, "%s has struct_size %zu. Start from its FAE_*_INIT macro.", name,
         size);
  }
  if (size > sizeof(Struct)) {
    fail(FAE_UNSUPPORTED,
         "%s has struct_size %zu, but this library (version %d) knows only %zu bytes. Link the "
         "library that matches your header.",
         name, size, FAE_VERSION, sizeof(Struct));
  }
  std::memcpy(&defaults, given, size);
  return defaults;
}

inline void check_workspace(void const* workspace, size_t bytes, size_t needed) {
  if (!workspace) bytes = 0;
  if (bytes < needed) {
    fail(FAE_WORKSPACE_TOO_SMALL,
         "workspace has %zu bytes. Give it %zu, or what the workspace query returns.", bytes,
         needed);
  }
}

}  // namespace fae
