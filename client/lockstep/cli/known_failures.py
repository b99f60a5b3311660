"""The file of known failures: reading it, and rewriting it from a run."""

import glob
import io
from collections.abc import Sequence
from pathlib import Path

from pydantic import RootModel
from ruamel.yaml import YAML

from lockstep_schemas.attachments import text_of
from lockstep_schemas.files import documents_of
from lockstep_schemas.folders import read_file
from lockstep_schemas.known_failures import KnownFailure, KnownFailures
from lockstep_schemas.limits import Allowance, Limits
from lockstep_schemas.refusals import Conflict, Invalid, field_path, validated
from lockstep_schemas.result import ResultSummary, Verdict
from lockstep_schemas.run import Run

_SAYS_NOTHING = (Verdict.UNAVAILABLE, Verdict.CANCELLED)


def read(path: Path, *, may_be_new: bool) -> list[KnownFailure]:
    if may_be_new and not path.exists():
        return []
    limits = Limits.read()
    documents = documents_of(str(path), text_of(str(path), read_file(str(path), limits)), Allowance(limits))
    if len(documents) > 1:
        raise Invalid(f"{path}: has several YAML documents, and must be one list")
    entries = documents[0] if documents else []
    return validated(RootModel[list[KnownFailure]], entries, lambda place: f"{path}: {field_path(place)}").root


def rewrite(path: Path, listed: Sequence[KnownFailure], run: Run, results: Sequence[ResultSummary]) -> str:
    """An entry stays while the run does not contradict it, and failures that are left over get one each."""
    if run.conclusion == "cancelled":
        raise Conflict(f"{path} was not rewritten, since the run was cancelled")
    judged, before = [each for each in results if each.verdict not in _SAYS_NOTHING], KnownFailures(listed)
    contradicted = set()
    for result in judged:
        for entry in before.about(result.case, result.backend):
            is_its_own = entry.case in (result.case, glob.escape(result.case)) and entry.backend == result.backend
            if result.verdict == Verdict.PASS or (is_its_own and result.verdict != Verdict(entry.verdict)):
                contradicted.add(entry)
    kept = [each for each in listed if each not in contradicted]
    after = KnownFailures(kept)
    added = [
        KnownFailure(
            case=glob.escape(each.case),
            backend=each.backend,
            verdict=each.verdict.value,
            reason=before.reason(each.case, each.backend, each.verdict) or each.message.partition("\n")[0][:200] or "?",
        )
        for each in judged
        if each.verdict.fails_the_run and not after.reason(each.case, each.backend, each.verdict)
    ]
    _write(path, listed, contradicted, sorted(added, key=lambda each: (each.case, each.backend)))
    wide = [
        f"{each.case} on {each.backend}" for each in listed if each in contradicted and "*" in each.case + each.backend
    ]
    warning = f"; these may have covered results that this run lacks: {', '.join(wide[:10])}" if wide else ""
    return f"{path}: {len(added):,} added, {len(listed) - len(kept):,} removed, {len(kept):,} kept{warning}"


def _write(path: Path, listed: Sequence[KnownFailure], dropped: set[KnownFailure], added: list[KnownFailure]) -> None:
    """The entries that stay keep their comments."""
    yaml = YAML()
    yaml.width = 4096
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        before = text_of(str(path), path.read_bytes()) if path.exists() else ""
        document = yaml.load(before) if listed else []
        heading = "" if listed else "".join(f"{line}\n" for line in before.splitlines() if line.startswith("#"))
        for index in reversed([index for index, each in enumerate(listed) if each in dropped]):
            del document[index]
        document.extend(each.model_dump() for each in added)
        yaml.dump(document or [], text := io.StringIO())
        path.write_text(heading + text.getvalue(), encoding="utf-8")
    except OSError as error:
        raise Invalid(f"{path}: {error.strerror}") from None
