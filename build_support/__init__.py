"""The build of flashattn_ext._C. It is in the sdist, and is not installed.

table.py      reads csrc/kernel_table.txt
codegen.py    writes the C++ for its rows
targets.py    chooses the GPUs to build for, and the rows that they need
toolchain.py  finds nvcc, CUTLASS and ninja
jobs.py       chooses how many compilers run at once
recipe.py     says which file is compiled with which flags
ninja.py      writes that as a ninja file, and runs it
command.py    the setuptools command that joins them
"""
