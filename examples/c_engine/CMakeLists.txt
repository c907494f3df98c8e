# docs/c_library.md says how to build this.
cmake_minimum_required(VERSION 3.19)
project(engine C)

set(LINKAGE shared CACHE STRING "Which libflashattn_ext to link: shared or static")

find_package(flashattn_ext 0.1 REQUIRED)
find_package(CUDAToolkit REQUIRED)

add_executable(engine main.c attention.c model.c scheduler.c)
set_target_properties(engine PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(engine flashattn_ext::${LINKAGE} CUDA::cudart_static m)
