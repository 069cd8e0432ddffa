"""Times every tensor method and its gradient beside PyTorch, and prints the lowest ratios first."""

import sys

from benchmarks import survey
from benchmarks.survey_rows import OPERATION_ROWS

TARGET = 0.7


def main() -> int:
    cases = [(row, number, case.method) for row in OPERATION_ROWS for number, case in enumerate(row.cases)]
    known = sorted({method for _, _, method in cases})
    arguments = survey.parse_arguments("benchmarks.operations", __doc__, "method", known)
    results = survey.run([(row, number) for row, number, method in cases if method in arguments.names], arguments)
    ratios = [result.ratio() for result in results if not result.failures]
    slow = sum(ratio < TARGET for ratio in ratios)
    print(f"Of {len(results)} cases, {slow} are under {TARGET} of PyTorch, and {len(results) - len(ratios)} failed.\n")
    print(survey.table(results, "Ratio", lambda ratio: ratio))
    return len(ratios) < len(results)


if __name__ == "__main__":
    sys.exit(main())
