"""The build of libflashattn_ext and flashattn_ext._C. It is in the sdist, and is not installed.

table.py      reads csrc/kernel_table.txt
codegen.py    writes the C++ for its rows
targets.py    chooses the GPUs to build for, and the rows that they need
toolchain.py  finds nvcc, CUTLASS and ninja
jobs.py       chooses how many compilers run at once
recipe.py     says which file is compiled with which flags
linking.py    says how the objects become the libraries and the module
cmake/        the CMake package, which is installed as it is
ninja.py      writes all that as a ninja file, and runs it
command.py    the setuptools command that joins them

feature_table.py is no part of the build: it writes the table of docs/features.md.
"""
