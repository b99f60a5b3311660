"""A folder that `--xla_dump_to` filled, to one case for each program."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PurePath
from typing import Any

from lockstep_schemas.attachments import Read, module_fields
from lockstep_schemas.case import Case
from lockstep_schemas.limits import Limits
from lockstep_schemas.refusals import titled, validated

_DUMPED = re.compile(r"(?P<folder>(?:.*/)?)module_(?P<counter>\d+)\.(?P<rest>[^/]+(?:/[^/]+)?)")
_UNOPTIMIZED_SNAPSHOT = r"(?:\.execution_\d+)?\.hlo_unoptimized_snapshot"
_SNAPSHOT = r"\.snapshot\.-?\d+\.pb|(?:\.execution_\d+)?\.hlo_snapshot\.pb"
_OPTIMIZED = r"\.(?:cpu_|(?:sm_[\d.]+\w?_|gfx\w+_)?gpu_)?after_optimizations"
_FORMS = [
    re.compile(rf"(?P<name>[^/]+?)(?:{ending})")
    for ending in (
        # The least lossy first. Text can elide constants, and an optimized module serves one platform.
        r"/module\.mlir",
        r"\.before_optimizations\.hlo\.pb",
        rf"{_UNOPTIMIZED_SNAPSHOT}\.pb",
        r"\.before_optimizations\.txt",
        _SNAPSHOT,
        rf"{_OPTIMIZED}\.hlo\.pb",
        rf"{_OPTIMIZED}\.txt",
        rf"{_UNOPTIMIZED_SNAPSHOT}\.txt",
    )
]
_WITH_VALUES = [re.compile(rf".*(?:{ending})") for ending in (_SNAPSHOT, rf"{_UNOPTIMIZED_SNAPSHOT}\.pb")]
_SEVERAL_DEVICES = re.compile(r"(?:num_partitions|num_replicas|replica_count) ?= ?(?!1\b)\d")


def dumped_programs(paths: Sequence[str]) -> dict[tuple[str, int], list[str]]:
    """The files of each program, by its folder and counter. Files that only look like a dump's are left out."""
    programs = defaultdict(list)
    for path in paths:
        if found := _DUMPED.fullmatch(path):
            programs[found["folder"], int(found["counter"])].append(path)
    return {key: files for key, files in sorted(programs.items()) if _best_form(files)}


def dump_cases(
    programs: dict[tuple[str, int], list[str]], read: Read, limits: Limits, note: Callable[[str], None]
) -> list[Case]:
    cases, seen, unused = [], Counter[str](), Counter[str]()
    for (folder, _), files in programs.items():
        name, path = _best_form(files) or ("", "")
        fields, used = module_fields(path, read(path), limits), {path}
        recorded = next((file for form in _WITH_VALUES for file in files if form.fullmatch(file)), None)
        if recorded and recorded != path and not _SEVERAL_DEVICES.search(fields.get("module", "")):
            try:
                fields |= _values(read(recorded))
                used.add(recorded)
            except ValueError as error:
                note(f"{recorded}: its values were not used: {error}")
        seen[name := folder + name] += 1  # A function is compiled again for each new shape.
        fields["name"] = name if seen[name] == 1 else f"{name}#{seen[name]}"
        cases.append(validated(Case, fields, partial(titled, path)))
        unused[folder] += len(files) - len(used)
    for folder, count in Counter(folder for folder, _ in programs).items():
        note(
            f"{PurePath(folder)}: a dump of {count:,} programs; ignored {unused[folder]:,} files: "
            "reports, generated code, later executions, and other forms of the same programs"
        )
    return cases


def _best_form(files: list[str]) -> tuple[str, str] | None:
    """A program's name, and the file to take it from."""
    for form in _FORMS:
        for path in files:
            if (dumped := _DUMPED.fullmatch(path)) and (found := form.fullmatch(dumped["rest"])):
                return found["name"], path
    return None


def _values(data: bytes) -> dict[str, Any]:
    from lockstep_schemas.snapshots import unwrap

    if (snapshot := unwrap(data)) is None:
        raise ValueError("it is not a snapshot")
    return snapshot.values()
