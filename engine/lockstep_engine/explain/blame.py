"""Searches the backend's passes for a smallest set whose removal cures the failure.

To leave out a pass that changes nothing gives the same compile. So a set that cures has one of the passes that change
the module, then one of those that change it without that one, and so on: a search by breadth finds a smallest.
"""

import re
from collections.abc import Sequence
from functools import partial

from lockstep_engine.dump import changes_in
from lockstep_engine.explain.lab import Lab
from lockstep_engine.explain.reproducer import shown
from lockstep_engine.explain.sameness import without_passes
from lockstep_engine.refusal import counted
from lockstep_schemas.backend import REFERENCES
from lockstep_schemas.case import Case
from lockstep_schemas.checks import CHANGES
from lockstep_schemas.explanation import Blame, PassChange

_MOST_PASSES = 3
_MOST_RUNS_SHOWN = 3
_METADATA = re.compile(r', metadata=\{(?:"(?:[^"\\]|\\.)*"|[^"}])*\}')


def blame(lab: Lab) -> None:
    wanted = lab.job.case.compile
    has_passes = lab.job.kind not in REFERENCES and wanted.passes != "none" and not wanted.only
    if not has_passes or (lab.is_mismatch and lab.findings.reference is None):
        return None
    kept = lab.state.best or lab.state.subject
    case, output = (lab.piece(kept).case, None) if kept else (lab.original(), lab.state.output)
    level: list[list[str]] = [[]]
    tried: set[frozenset[str]] = set()
    for _ in range(_MOST_PASSES):
        uncured = []
        for skipped in level:
            for name in lab.once(f"changers without {skipped}", partial(_changers, lab, case, skipped)):
                if frozenset(skip := [*skipped, name]) in tried:
                    continue
                tried.add(frozenset(skip))
                lab.report(progress=f"without {', '.join(skip)}")
                effect = lab.once(f"without {skip}", partial(without_passes, lab, case, skip, output))
                if effect == "cured":
                    return _cured(lab, case, skip)
                uncured += [skip] if effect == "same" else []
        level = uncured
    message = (
        f"no set of up to {_MOST_PASSES} passes cures it ({counted(len(tried), 'set')} tried), so look at the "
        "emitted code, the kernels, or a pass that the compiler cannot do without"
    )
    return lab.report(
        blame=Blame(passes=[], message=message if tried else "the backend showed no pass that changes it")
    )


def _changes(lab: Lab, case: Case, skip: Sequence[str]) -> list[PassChange]:
    """A compile that is not to run leaves them even if it crashes."""
    watched = case.model_copy(update={"compile": lab.compile(skip), "execute": False, "keep": [CHANGES]})
    kept = {each.name: each.digest for each in lab.run(lab.job.backend, watched, for_values=False).outcome.artifacts}
    return changes_in(_METADATA.sub("", lab.blobs[kept[CHANGES]].decode())) if CHANGES in kept else []


def _changers(lab: Lab, case: Case, skip: Sequence[str]) -> list[str]:
    """The pass that a compile ended in comes first."""
    changes = sorted(_changes(lab, case, skip), key=lambda each: each.after is not None)
    return list(dict.fromkeys(each.name for each in changes))


def _cured(lab: Lab, case: Case, skip: list[str]) -> None:
    found = Blame(passes=skip, message=f"without {' and '.join(skip)}, the failure is gone")
    lab.report(blame=found)
    for count, name in enumerate(skip):
        runs = [each for each in _changes(lab, case, skip[:count]) if each.name == name][-_MOST_RUNS_SHOWN:]
        cut = [
            PassChange(name=name, before=shown(each.before), after=each.after and shown(each.after)) for each in runs
        ]
        lab.report(blame=(found := found.model_copy(update={"changes": [*found.changes, *cut]})))
    if lab.state.subject:
        is_cured = without_passes(lab, lab.original(), skip, lab.state.output) == "cured"
        where = "from the reduced case and the original" if is_cured else "from the reduced case, but not the original"
        lab.report(blame=found.model_copy(update={"message": f"{found.message} {where}"}))
