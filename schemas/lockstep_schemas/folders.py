"""Files and folders on this machine to cases."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from lockstep_schemas.case import Case
from lockstep_schemas.files import CASE_SUFFIXES, MODULE_SUFFIXES, cases_of
from lockstep_schemas.limits import Limits
from lockstep_schemas.refusals import Invalid

_HLO_HEADER = re.compile(rb"^(\xef\xbb\xbf)?HloModule ", re.MULTILINE)


def load_cases(*paths: str | os.PathLike[str]) -> list[Case]:
    """The cases in files and folders. A folder gives its case files, and the modules that none of them names."""
    limits = Limits.read()

    def read(path: str) -> bytes:
        try:
            limits.enforce("request_bytes", Path(path).stat().st_size, path)
            return Path(path).read_bytes()
        except (OSError, ValueError) as error:
            raise Invalid(f"{path}: {getattr(error, 'strerror', error)}") from None

    given = [_shortest(Path(path)) for path in paths]
    found = (file for path in given for file in (_search(path) if path.is_dir() else [path]))
    files = list(dict.fromkeys(os.path.normpath(file) for file in found))
    return cases_of(files, read, limits, keep=frozenset(map(os.path.normpath, given)))


def _shortest(path: Path) -> Path:
    """Cases are named after their paths, and a name should not depend on where a checkout is."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _search(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:
        return
    try:
        for path in sorted(folder.iterdir()):
            if path.name.startswith("."):
                continue
            if path.is_dir():
                yield from _search(path, (*above, folder.resolve()))
            elif path.name.lower().endswith(CASE_SUFFIXES + MODULE_SUFFIXES) or _is_hlo_dump(path):
                yield path
    except OSError as error:  # To pass over a folder in silence would be to pass its cases.
        raise Invalid(f"{error.filename}: {error.strerror}") from None


def _is_hlo_dump(path: Path) -> bool:
    """XLA dumps modules as `.txt`, among reports that end the same way."""
    if path.suffix != ".txt":
        return False
    with path.open("rb") as file:
        return bool(_HLO_HEADER.search(file.read(4096)))
