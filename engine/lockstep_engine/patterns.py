"""FileCheck, by way of the `filecheck` library."""

import io
import re

from filecheck.error import ParseError
from filecheck.finput import FInput
from filecheck.matcher import Matcher
from filecheck.ops import CheckOp, NumSubst
from filecheck.options import Options
from filecheck.parser import Parser, pattern_for_opts

from lockstep_engine.refusal import Mistaken

_LIKE_A_DIRECTIVE = re.compile(r"(?<![\w-])CHECK[\w{}-]*\s*:", re.IGNORECASE)
_COMMENT = re.compile(r"\b(COM|RUN):")
_COMPLAINT = re.compile(r"^pattern:(\d+): error: (.*)\n(?:Current position at|Matching at:) (\d+)", re.MULTILINE)
_NOT_THE_TEXTS_FAULT = ("referenced before assignment", "Malformed regex")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LONGEST_LINE = 200


def validate(pattern: str) -> None:
    """FileCheck passes over a line that it does not understand, and a check that is passed over cannot fail."""
    try:
        directives: dict[int, CheckOp] = {each.source_line: each for each in _parser(pattern)}
    except ParseError as error:
        raise Mistaken(f"line {error.line_no} of the pattern: {error.message}") from None
    for number, line in enumerate(pattern.split("\n"), 1):
        found = [] if _COMMENT.search(line) else _LIKE_A_DIRECTIVE.findall(line)
        if len(found) > 1:
            raise Mistaken(f"line {number} of the pattern has two directives; in YAML, begin several lines with |")
        if found and number not in directives:
            raise Mistaken(f"line {number} of the pattern: {found[0]} is not a directive with the prefix CHECK")
        if found and any(isinstance(each, NumSubst) for each in directives[number].uops):
            raise Mistaken(f"line {number} of the pattern: numeric expressions are not supported")
    if not directives:
        raise Mistaken("the pattern has no directive; begin a line with CHECK:")


class _Text(FInput):
    def print_line(self, pos_override: int | None = None, end_pos: int | None = None) -> str:
        """The line's number alone. The library's own is wrong for any place but the present one."""
        place = self.range.start if pos_override is None else pos_override
        return str(self.content.count("\n", 0, place + 1) + 1)


def mismatch(pattern: str, text: str) -> str | None:
    """The directive that failed, and the text around the place."""
    parser = _parser(pattern)
    matcher = Matcher(parser.opts, _Text("text", f"{text.rstrip()}\n"), parser)
    matcher.stderr = said = io.StringIO()
    if matcher.run() == 0:
        return None
    words = _COLOUR.sub("", said.getvalue())
    if (complaint := _COMPLAINT.search(words)) is None:
        return words.strip()
    directive, line = pattern.split("\n")[int(complaint[1]) - 1].strip(), int(complaint[3])
    if any(each in complaint[2] for each in _NOT_THE_TEXTS_FAULT):
        raise Mistaken(f"{directive}: {complaint[2]}")
    if "Matching at:" in words:
        return f"`{directive}` matches here:\n{around(text, line)}"
    if near := re.search(r"Possible intended match at:\n(\d+)", words):
        return f"`{directive}` is not found from line {line} on; the nearest is:\n{around(text, int(near[1]))}"
    return f"`{directive}` is not found from here on:\n{around(text, line)}"


def around(text: str, line: int, reach: int = 2) -> str:
    """That line, marked, among its neighbours."""
    numbered = list(enumerate(text.split("\n"), 1))[max(0, line - 1 - reach) : line + reach]
    return "\n".join(f"{'>' if at == line else ' '}{at:5} | {each[:_LONGEST_LINE]}".rstrip() for at, each in numbered)


def _parser(pattern: str) -> Parser:
    options = Options("pattern", input_file="text")
    return Parser(options, io.StringIO(pattern), *pattern_for_opts(options))
