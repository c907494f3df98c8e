"""How the objects become the C library, shared and static, and the Python module that calls it.

Both libraries hold a CUDA runtime of their own, kept private. So they load without a driver or a
toolkit, and beside any CUDA version that torch or an engine brings.
"""

from collections.abc import Sequence
from pathlib import Path

from build_support.codegen import write_if_changed
from build_support.ninja import Product, Unit
from build_support.recipe import Recipe

# A wheel holds no symbolic links, so one name serves the linker and the loader. It needs no
# number, since the C API only grows.
SHARED = "libflashattn_ext.so"
STATIC = "libflashattn_ext.a"
LIBRARY_FOLDER = "lib"

_PUBLIC_SYMBOLS = "fae_*"
_PROJECT = Path(__file__).resolve().parents[1]


def products(recipe: Recipe, units: Sequence[Unit], module: str) -> list[Product]:
    binding = [unit.object_name for unit in units if unit.binds_python]
    library = [unit.object_name for unit in units if not unit.binds_python]
    return [_shared(recipe, library), _static(recipe, library), _module(recipe, binding, module)]


def library_files(folder: Path) -> dict[str, Path]:
    """All that a C caller needs, by its place in the package. `folder` is where ninja ran."""
    cmake = sorted((_PROJECT / "build_support" / "cmake").glob("*.cmake"))
    return {
        "include/flashattn_ext.h": _PROJECT / "csrc" / "include" / "flashattn_ext.h",
        **{f"{LIBRARY_FOLDER}/{name}": folder / name for name in (SHARED, STATIC)},
        **{f"{LIBRARY_FOLDER}/cmake/flashattn_ext/{path.name}": path for path in cmake},
    }


def _shared(recipe: Recipe, objects: list[str]) -> Product:
    script = f"{{ global: {_PUBLIC_SYMBOLS}; local: *; }};\n"
    exports = str(write_if_changed(recipe.generated / "exports.map", script))
    flags = ["-shared", f"-Wl,-soname,{SHARED},-Bsymbolic,-z,defs"]
    flags += ["-Xlinker", f"--version-script={exports}"]  # -Wl would split a path at a comma
    libraries = [*_cuda_runtime(recipe), "-ldl", "-lpthread", "-lrt"]
    link = [*recipe.host_compiler, *flags, *objects, *libraries, "-o", SHARED]
    return Product(SHARED, [*objects, exports], [link])


def _static(recipe: Recipe, objects: list[str]) -> Product:
    """One object, in which all but the public symbols are local and so can clash with nothing."""
    whole = "objects/flashattn_ext.o"
    # Left in their groups, our copies of inline functions could be dropped for the caller's,
    # which a local symbol cannot refer to.
    flags = ["-r", "-nostdlib", "-Wl,--force-group-allocation"]
    commands = [
        [*recipe.host_compiler, *flags, *objects, *_cuda_runtime(recipe), "-o", whole],
        ["objcopy", "--wildcard", f"--keep-global-symbol={_PUBLIC_SYMBOLS}", whole],
        ["ar", "rcs", STATIC, whole],
    ]
    return Product(STATIC, objects, commands)


def _module(recipe: Recipe, objects: list[str], module: str) -> Product:
    # The old kind of rpath, which wins over a library of the same name on LD_LIBRARY_PATH.
    flags = ["-shared", f"-Wl,--disable-new-dtags,-rpath,$ORIGIN/{LIBRARY_FOLDER}"]
    link = [*recipe.host_compiler, *flags, *objects, SHARED, "-o", module]
    return Product(module, [*objects, SHARED], [link])


def _cuda_runtime(recipe: Recipe) -> list[str]:
    return [*(f"-L{folder}" for folder in recipe.cuda.library_dirs), "-lcudart_static"]
