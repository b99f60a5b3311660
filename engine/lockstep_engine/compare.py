"""One tensor held against another, element by element."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from lockstep_schemas.comparison import Comparison, Difference, Rule, Tally
from lockstep_schemas.dtypes import Array, ElementType, TensorType

WORST = 5
_CHUNK = 2**16
"""Elements at a time, so that the f64 temporaries stay small whatever the tensor."""


@dataclass(frozen=True)
class _Errors:
    """For each element of a chunk. The distances are 0 where `measured` is not."""

    within: Array
    measured: Array
    """Both sides are finite."""
    abs: Array
    rel: Array
    ulp: Array

    def __and__(self, other: "_Errors") -> "_Errors":
        """Of a complex number, from those of its parts."""
        return _Errors(
            self.within & other.within,
            self.measured & other.measured,
            np.maximum(self.abs, other.abs),
            np.maximum(self.rel, other.rel),
            np.maximum(self.ulp, other.ulp),
        )


def compare(
    actual: Array, expected: Array, rule: Rule, *, subject: str, output: int = 0, any_nan: bool = False
) -> Comparison:
    """`any_nan`: the expected NaNs were written as `nan`, so even `bitwise` has no bits to hold them to."""
    type_, expected_type = TensorType.of(actual), TensorType.of(expected)
    is_float = type_.element.kind in ("float", "complex")
    comparison = Comparison(
        subject=subject,
        output=output,
        passed=False,
        actual_type=str(type_),
        expected_type=str(expected_type),
        tolerance=rule if is_float else Rule(source=rule.source),
    )
    if type_ != expected_type:
        return comparison

    differing, max_abs, max_rel, max_ulp = 0, 0.0, 0.0, 0
    nans, infinities = np.zeros(2, int), np.zeros(2, int)
    worst: list[Difference] = []
    flat = actual.reshape(-1), expected.reshape(-1)
    for start in range(0, actual.size, _CHUNK):
        got, wanted = (side[start : start + _CHUNK] for side in flat)
        with np.errstate(all="ignore"):
            errors = _errors(got, wanted, type_.element, rule, any_nan)
            if is_float and not errors.measured.all():
                nans += np.isnan(got).sum(), np.isnan(wanted).sum()
                infinities += np.isinf(got).sum(), np.isinf(wanted).sum()
        max_abs = max(max_abs, float(errors.abs.max()))
        max_rel = max(max_rel, float(errors.rel.max()))
        max_ulp = max(max_ulp, int(errors.ulp.max()))
        outside = np.flatnonzero(~errors.within)
        differing += outside.size
        badness = np.where(errors.measured[outside], errors.abs[outside], np.inf)
        for at in outside[np.argsort(-badness, kind="stable")[:WORST]]:
            index = [int(i) for i in np.unravel_index(start + at, actual.shape)]
            worst.append(_difference(index, got[at : at + 1], wanted[at : at + 1], errors, at, is_float))
        worst = sorted(worst, key=lambda each: -np.inf if each.abs is None else -each.abs)[:WORST]

    return comparison.model_copy(
        update={
            "passed": differing == 0,
            "elements": actual.size,
            "differing": differing,
            "max_abs": max_abs,
            "max_rel": max_rel,
            "max_ulp": max_ulp if is_float else None,
            "nans": Tally(actual=nans[0], expected=nans[1]),
            "infinities": Tally(actual=infinities[0], expected=infinities[1]),
            "worst": worst,
        }
    )


def _errors(got: Array, wanted: Array, element: ElementType, rule: Rule, any_nan: bool) -> _Errors:
    if element.kind in ("bool", "integer"):
        return _integer_errors(got, wanted)
    parts = [(got.real, wanted.real), (got.imag, wanted.imag)] if element.kind == "complex" else [(got, wanted)]
    floors = rule.rel_floor or [0.0] * len(parts)
    errors = reduce(
        _Errors.__and__,
        (_float_errors(*part, element.part, rule, floor, any_nan) for part, floor in zip(parts, floors, strict=True)),
    )
    return replace(errors, within=errors.within & (errors.ulp >= rule.min_ulp)) if rule.min_ulp else errors


def _integer_errors(got: Array, wanted: Array) -> _Errors:
    """In integers throughout: neighbouring 64-bit values are the same f64."""
    a, e = (side if side.dtype == np.uint64 else side.astype(np.int64) for side in (got, wanted))
    gap = (np.maximum(a, e).view(np.uint64) - np.minimum(a, e).view(np.uint64)).astype(np.float64)
    return _Errors(a == e, np.ones(a.shape, bool), gap, _relative(gap, e.astype(np.float64)), np.zeros(a.shape, int))


def _float_errors(got: Array, wanted: Array, element: ElementType, rule: Rule, floor: float, any_nan: bool) -> _Errors:
    a, e = got.astype(np.float64), wanted.astype(np.float64)
    a_bits, e_bits = (side.view(f"u{side.itemsize}") for side in (got, wanted))
    finite = np.isfinite(a) & np.isfinite(e)
    both_nan = np.isnan(a) & np.isnan(e)
    gap = np.where(finite, np.abs(a - e), 0)
    ulp = np.where(finite, _ulp_distance(a_bits, e_bits, element), 0)

    if rule.bitwise:
        within = (a_bits == e_bits) | (both_nan & any_nan)
    else:
        within = (a == e) | both_nan
        if rule.abs is not None:
            within |= finite & (gap <= rule.abs)
        if rule.rel is not None:
            within |= finite & (gap <= rule.rel * np.maximum(np.abs(e), floor))
        if rule.ulp is not None:
            within |= finite & (ulp <= rule.ulp)
    return _Errors(within, finite, gap, _relative(gap, e), ulp)


def _relative(gap: Array, expected: Array) -> Array:
    return np.where(gap == 0, 0, gap / np.abs(expected))


def _ulp_distance(a: Array, e: Array, element: ElementType) -> Array:
    """A float's bits are a sign and a magnitude, and the magnitudes count the floats outward from zero."""
    sign = 0 if element.name == "f8e8m0fnu" else 1 << (element.bits - 1)
    magnitude = (1 << element.bits) - 1 - sign
    a, e = a.astype(np.uint64), e.astype(np.uint64)
    a_steps, e_steps = a & magnitude, e & magnitude
    return np.where((a ^ e) & sign, a_steps + e_steps, np.maximum(a_steps, e_steps) - np.minimum(a_steps, e_steps))


def _difference(index: list[int], got: Array, wanted: Array, errors: _Errors, at: int, is_float: bool) -> Difference:
    actual, expected = _spelled(got), _spelled(wanted)
    if actual == expected:  # Two NaNs, whose bits differ.
        actual, expected = (f"{_spelled(side)} (0x{side.tobytes()[::-1].hex()})" for side in (got, wanted))
    measured = errors.measured[at]
    return Difference(
        index=index,
        actual=actual,
        expected=expected,
        abs=errors.abs[at] if measured else None,
        rel=errors.rel[at] if measured else None,
        ulp=int(errors.ulp[at]) if measured and is_float else None,
    )


def _spelled(one: Array) -> str:
    """As a case would write it, with the digits that tell it from its neighbours."""
    return str(one[0]).strip("()").lower()
