"""How kernels are compiled and cached."""

import inspect
import os
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import cgutils, event, types
from numba.core.caching import FunctionCache
from numba.core.compiler import Compiler
from numba.extending import intrinsic

_Function = TypeVar("_Function", bound=Callable[..., Any])

# No fast-math: the kernels rely on infinities, and results must not depend on the processor.
_OPTIONS = {"error_model": "numpy", "nogil": True}
_INNER = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
_uncached: list[str] = []
_entry_points: dict[object, object] = {}
_warm_ups: list[Callable[[], None]] = []
_warming: list[subprocess.Popen[bytes]] = []

# A helper is compiled once for each width of integer that it is given. This makes them all one.
wide = cast(Callable[[Any], int], np.int64)


class _TolerantCache(FunctionCache):  # type: ignore[misc]
    """A cache of machine code whose failures cost only time, as after a crash or on a full disk."""

    def __init__(self, function: Callable[..., Any], *, is_bare: bool) -> None:
        super().__init__(function)
        # numba's own method first starts its compiler and its runtime, which takes longer than a small simulation.
        # The machine code of a bare kernel needs neither.
        self._load = self._load_overload if is_bare else super().load_overload

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return self._load(signature, context)
        except Exception:  # Unpickling a damaged file can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with suppress(Exception):  # Saving reads the index too, which is still damaged if it could not be replaced.
            super().save_overload(signature, compiled)


def kernel(function: _Function, **options: bool) -> _Function:
    """Compile a function that Python calls, and keep the machine code on disk.

    numba caches beside the source or, where the install is read-only, in the user's cache folder.
    """
    # numba watches only the function's own file. Naming the cache after its neighbours too keeps an upgrade that
    # changes a helper from running the old code.
    sources = sorted(Path(inspect.getfile(function)).parent.glob("*.py"))
    function.__qualname__ += f"_{zlib.crc32(b''.join(map(Path.read_bytes, (*sources, Path(__file__))))):08x}"
    compiled = numba.njit(**_OPTIONS, **options)(function)
    try:
        compiled._cache = _TolerantCache(function, is_bare="_nrt" in options)  # as `cache=True` does with its own class
    except RuntimeError:  # Neither place can be written.
        _uncached.append(function.__name__)
    return cast(_Function, compiled)


def bare_kernel(function: _Function) -> _Function:
    """Compile a kernel that allocates nothing, so that it need not count references to its arrays."""
    return kernel(function, _nrt=False, no_cfunc_wrapper=True)


class _HelperCompiler(Compiler):  # type: ignore[misc]
    """Leaves a helper to be optimized as part of its kernel. Doing it alone too takes a quarter of a first run."""

    def compile_extra(self, function: Callable[..., Any]) -> object:
        library = self.state.library = self.state.targetctx.codegen().create_library(function.__qualname__)
        library._optimize_final_module = lambda: None  # If numba renames this, only that time is lost.
        return super().compile_extra(function)


def helper(function: _Function) -> _Function:
    """Compile a function that only kernels call, and that allocates nothing.

    Leaving out numba's runtime removes the reference counting of every array argument at every call.
    """
    return cast(_Function, numba.njit(pipeline_class=_HelperCompiler, **_INNER)(function))


def inline(function: _Function) -> _Function:
    """Compile a helper into its callers. A call passes seven words for each array, which shows in the inner loops."""
    return cast(_Function, numba.njit(forceinline=True, pipeline_class=_HelperCompiler, **_INNER)(function))


def _prefetch(_: object, array: Any, index: Any) -> tuple[Any, Any]:
    def emit(context: Any, builder: Any, _: object, values: list[Any]) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        at = context.cast(builder, values[1], index, types.intp)
        record = builder.bitcast(builder.gep(data, [at]), cgutils.voidptr_t)
        word, ir = cgutils.int32_t, cgutils.ir
        kind = ir.FunctionType(ir.VoidType(), [record.type, word, word, word])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [record.type], kind)
        for offset in range(0, 128, 64):
            builder.call(hint, [builder.gep(record, [word(offset)]), word(1), word(3), word(1)])

    return types.void(array, index), emit


# prefetch(array, index) has the processor load 128 bytes from there into its cache, while the kernel goes on.
prefetch: Callable[[Any, int], None] = (lambda *_: None) if numba.config.DISABLE_JIT else intrinsic(_prefetch)


def entry_point(function: _Function, *example: object) -> _Function:
    """Return a kernel's machine code for arguments like these, to be called without the check of their types.

    That check takes longer than a small simulation step. The caller must see to it that arrays are like the example's.
    """
    if function not in _entry_points:
        _await_warm_ups()
        build = getattr(function, "compile", None)  # Under NUMBA_DISABLE_JIT it is plain Python.
        _entry_points[function] = build(tuple(map(numba.typeof, example))) if build else function
    return cast(_Function, _entry_points[function])


def warm_up(function: Callable[[], None]) -> Callable[[], None]:
    """Have a second process call a function when this one begins to compile, so that a first run uses two cores.

    The function calls kernels that are needed late, through `entry_point`. This process then finds them on disk.
    """
    _warm_ups.append(function)
    return function


def _start_warm_ups() -> None:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    while _warm_ups and not _uncached:
        function = _warm_ups.pop()
        command = [sys.executable, "-P", "-c", f"from {function.__module__} import {function.__name__} as f; f()"]
        with suppress(OSError):  # Whatever goes wrong there, this process compiles what is missing.
            _warming.append(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL))


def _await_warm_ups() -> None:
    while _warming:
        _warming.pop().wait()


class _Announcer(event.Listener):  # type: ignore[misc]
    def __init__(self, say: Callable[[str], None]) -> None:
        self._announce = say
        self._announced = False

    def on_start(self, _: object) -> None:
        if not self._announced:
            self._announced = True
            after = "set NUMBA_CACHE_DIR to a writable folder to keep them" if _uncached else "later runs skip this"
            self._announce(f"compiling the simulation kernels, which takes some seconds; {after}")
            _start_warm_ups()

    def on_end(self, _: object) -> None:
        """Say nothing more."""


@contextmanager
def announce_compilation(say: Callable[[str], None]) -> Iterator[None]:
    """Call `say` once if anything inside the block has to be compiled, and start the warm-ups then."""
    with event.install_listener("numba:compile", _Announcer(say)):
        yield
    _await_warm_ups()
