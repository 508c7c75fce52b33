"""Judges answers in mathematics with math-verify, under the options and limits of TRL's accuracy rewards."""

from __future__ import annotations

import multiprocessing
import sys
from typing import Any

import math_verify
from latex2sympy2_extended import NormalizationConfig

# math-verify's own limits cannot interrupt arithmetic in C, so a process does the judging and can be killed.
SECONDS_PER_ANSWER = 30

judges: list[Any] = []


def judge(solution: str, answer: str) -> tuple[float | None, str, str]:
    expected = math_verify.parse(solution, parsing_timeout=10)
    if not expected:
        return None, "[unparseable]", "[skipped]"
    boxed_first = math_verify.LatexExtractionConfig(
        try_extract_without_anchor=False,
        boxed_match_priority=0,
        normalization_config=NormalizationConfig(units=True),
    )
    given = math_verify.parse(answer, [boxed_first], extraction_mode="first_match", parsing_timeout=10)
    is_right = math_verify.verify(expected, given, timeout_seconds=5)
    return float(is_right), str(expected), str(given or "[unparseable]")


def grade(pairs: list[list[str]]) -> list[tuple[float | None, str, str]]:
    grades = []
    for pair in pairs:
        if not judges:
            judges.append(multiprocessing.get_context("fork").Pool(1))
        try:
            grades.append(judges[0].apply_async(judge, pair).get(SECONDS_PER_ANSWER))
        except multiprocessing.TimeoutError:
            judges.pop().terminate()
            print(
                f"warning: an answer was not graded in {SECONDS_PER_ANSWER} s, and scores 0", file=sys.stderr
            )
            grades.append((0.0, "[timeout]", "[timeout]"))
    return grades
