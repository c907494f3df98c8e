# find_package(flashattn_ext) gives flashattn_ext::shared and flashattn_ext::static.
# Every path is relative to this file, so include/ and lib/ may be moved, side by side.

if(TARGET flashattn_ext::shared)
  return()
endif()

get_filename_component(_fae_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(flashattn_ext::shared SHARED IMPORTED)
set_target_properties(flashattn_ext::shared PROPERTIES
  IMPORTED_LOCATION "${_fae_prefix}/lib/libflashattn_ext.so"
  IMPORTED_SONAME libflashattn_ext.so
  INTERFACE_INCLUDE_DIRECTORIES "${_fae_prefix}/include")

# stdc++ is named, so that a project in C alone can link it.
add_library(flashattn_ext::static STATIC IMPORTED)
set_target_properties(flashattn_ext::static PROPERTIES
  IMPORTED_LOCATION "${_fae_prefix}/lib/libflashattn_ext.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_fae_prefix}/include"
  INTERFACE_LINK_LIBRARIES "stdc++;m;dl;pthread;rt")

unset(_fae_prefix)
