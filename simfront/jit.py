"""How kernels are compiled and cached."""

import inspect
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event

_Function = TypeVar("_Function", bound=Callable[..., Any])

# No fast-math: the kernels rely on infinities, and results must not depend on the processor.
_OPTIONS = {"error_model": "numpy", "nogil": True}
_uncached: list[str] = []


def kernel(function: _Function) -> _Function:
    """Compile a function that Python calls, and keep the machine code on disk.

    numba caches beside the source or, where the install is read-only, in the user's cache folder.
    """
    # numba watches only the function's own file. Naming the cache after its neighbours too keeps an upgrade that
    # changes a helper from running the old code.
    sources = sorted(Path(inspect.getfile(function)).parent.glob("*.py"))
    function.__qualname__ += f"_{zlib.crc32(b''.join(map(Path.read_bytes, (*sources, Path(__file__))))):08x}"
    try:
        return cast(_Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # Neither place can be written.
        _uncached.append(function.__name__)
        return cast(_Function, numba.njit(**_OPTIONS)(function))


def helper(function: _Function) -> _Function:
    """Compile a function that only kernels call, and that allocates nothing.

    Leaving out numba's runtime removes the reference counting of every array argument at every call.
    """
    return cast(_Function, numba.njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


class _Announcer(event.Listener):  # type: ignore[misc]
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._said = False

    def on_start(self, _: object) -> None:
        if not self._said:
            self._said = True
            after = "set NUMBA_CACHE_DIR to a writable folder to keep them" if _uncached else "later runs skip this"
            self._say(f"compiling the simulation kernels, which takes some seconds; {after}")

    def on_end(self, _: object) -> None:
        """Say nothing more."""


@contextmanager
def announce_compilation(say: Callable[[str], None]) -> Iterator[None]:
    """Call `say` once if anything inside the block has to be compiled."""
    with event.install_listener("numba:compile", _Announcer(say)):
        yield
