from tests.judging import judge, judge_case  # noqa: F401
