"""Case files and bare module files to cases."""

import posixpath
import re
from functools import partial
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError

from lockstep_schemas.attachments import Read, attached, module_fields, text_of
from lockstep_schemas.case import Case
from lockstep_schemas.limits import Limits
from lockstep_schemas.refusals import Invalid, titled, validated
from lockstep_schemas.strict_json import parse_json

CASE_SUFFIXES = (".case.yaml", ".case.yml", ".case.json")
MODULE_SUFFIXES = (".hlo", ".hlotxt", ".mlir", ".stablehlo", ".mlirbc")

_PART_RULE = re.compile(r"^// -----[ \t]*$", re.MULTILINE)
_CODE_LINE = re.compile(r"^[ \t]*(?!//)\S", re.MULTILINE)
_VALUE_BYTES = 16
"""What each value of a YAML file counts against the request's limit, once its aliases are expanded."""


def holds_cases(path: str) -> bool:
    """Whether a file that the user named is read as cases, or else as a bare module."""
    return path.lower().endswith((".yaml", ".yml", ".json"))


def cases_in(path: str, read: Read, limits: Limits) -> list[Case]:
    """The cases of a case file or of a bare module file, named after `path` unless they name themselves."""
    data = read(path)
    if holds_cases(path):
        entries = _entries(path, text_of(path, data), limits)
    else:
        fields = module_fields(path, data, limits)
        limits.enforce("module_bytes", len(fields.get("module_base64", data)), f"{path}: module")
        entries = _parts(fields["module"]) if "module" in fields else [fields]
    limits.enforce("cases", len(entries), f"{path}: the number of cases")

    def beside(name: str) -> bytes:
        return read(posixpath.normpath(posixpath.join(posixpath.dirname(path), name)))

    cases = []
    for number, entry in enumerate(entries, 1):
        name = path if len(entries) == 1 else f"{path}#{number}"
        title = name
        if isinstance(entry, dict):
            if entry.get("name") is not None:
                title = f"{path}: case {entry['name']!r}"
            entry = attached(entry, beside, limits, partial(titled, title))
            entry = {**entry, "name": name} if entry.get("name") is None else entry
        cases.append(validated(Case, entry, partial(titled, title)))
    return cases


def _parts(text: str) -> list[dict[str, Any]]:
    """A case for each of a file's `// -----` parts."""
    parts, line = [], 1
    for part in _PART_RULE.split(text):
        if _CODE_LINE.search(part):
            parts.append({"module": part, "module_line": line})
        line += part.count("\n")
    return parts or [{"module": text}]


def documents_of(path: str, text: str, limits: Limits) -> list[Any]:
    """Those of a YAML or JSON file that are not empty."""
    size = 0
    try:
        if path.lower().endswith(".json"):
            documents = [parse_json(text)]
        else:
            documents = list(YAML(typ="safe", pure=True).load_all(text))
            size = _expanded_size(documents, {})
    except MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise Invalid(f"{path}: {line}{error.problem}") from None
    except RecursionError:
        raise Invalid(f"{path}: is nested too deeply, or contains itself") from None
    except Exception as error:  # On a value unlike its tag, the YAML reader raises whatever Python does.
        raise Invalid(f"{path}: {str(error) or 'is not valid YAML'}") from None
    limits.enforce("request_bytes", size, f"{path}, with its aliases expanded,")
    return [each for each in documents if each is not None]


def _entries(path: str, text: str, limits: Limits) -> list[Any]:
    documents = documents_of(path, text, limits)
    entries = [entry for document in documents for entry in (document if isinstance(document, list) else [document])]
    if not entries:
        raise Invalid(f"{path}: has no cases")
    return entries


def _expanded_size(node: object, known: dict[int, int]) -> int:
    if not isinstance(node, list | tuple | dict):
        return _VALUE_BYTES + (len(node) if isinstance(node, str | bytes) else 0)
    if id(node) not in known:
        children = node.values() if isinstance(node, dict) else node
        known[id(node)] = _VALUE_BYTES + sum(_expanded_size(child, known) for child in children)
    return known[id(node)]


def cases_of(paths: list[str], read: Read, limits: Limits, *, keep: frozenset[str] = frozenset()) -> list[Case]:
    """The cases of several files, in order. A file that a case names is no case itself, unless in `keep`."""
    named: set[str] = set()

    def read_and_note(path: str) -> bytes:
        named.add(path)
        return read(path)

    by_path = {path: cases_in(path, read_and_note, limits) for path in paths if holds_cases(path)}
    homes: dict[str | None, str] = {}
    cases = []
    for path in paths:
        if path not in by_path and (path in keep or path not in named):
            by_path[path] = cases_in(path, read, limits)
        for case in by_path.get(path, []):
            if case.name in homes:
                raise Invalid(f"{path}: case {case.name!r}: name: is taken by a case in {homes[case.name]}")
            homes[case.name] = path
            cases.append(case)
        limits.enforce("cases", len(cases), "the number of cases")
    return cases
