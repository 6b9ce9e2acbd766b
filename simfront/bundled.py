"""The workloads and cluster families that ship with simfront."""

from pathlib import Path

_PACKAGE = Path(__file__).parent


def bundled(folder: str, *suffixes: str) -> dict[str, Path]:
    """Return the files in `workloads` or `topologies`, by name. A wheel holds them inside the package."""
    installed = _PACKAGE / "_bundled" / folder
    home = installed if installed.is_dir() else _PACKAGE.parent / folder
    return {path.name: path for path in sorted(home.iterdir()) if path.suffix in suffixes}
