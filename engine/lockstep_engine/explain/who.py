"""Who is right: each backend's failing output, held to that of the program in f64."""

from lockstep_engine.explain.lab import Lab
from lockstep_engine.explain.sameness import held_to
from lockstep_schemas.backend import WIDENED


def measure(lab: Lab) -> None:
    if not lab.is_mismatch:
        return
    case, index = lab.original(), lab.state.output
    wide = lab.run(WIDENED, case)
    if wide.outputs is None:
        lab.note(f"{WIDENED} gave {wide.outcome.verdict}: {wide.outcome.message.partition(chr(10))[0]}")
        return
    fresh = {lab.job.backend: lab.on_backend(case).outputs, lab.findings.reference: lab.on_reference(case)}
    outputs = {name: found[index] for name, found in fresh.items() if name and found}
    for name, kept in lab.inquiry.others.items():
        if name not in outputs and index < len(kept) and kept[index].kept:
            outputs[name] = lab.array(kept[index])
    outputs.pop(WIDENED, None)
    if lab.state.expected:
        outputs["the expected values"] = lab.array(lab.state.expected)
    found = {name: held_to(lab, each, wide.outputs[index], f"output {index}") for name, each in outputs.items()}
    lab.report(against_f64=found)
