"""Times equal ways to write each headline kernel, and prints each one's time over that of the usual way."""

import sys

from benchmarks import survey
from benchmarks.survey_rows import SPELLING_ROWS

TARGET = 1.3


def main() -> int:
    arguments = survey.parse_arguments("benchmarks.spellings", __doc__, "kernel", SPELLING_ROWS)
    rows = [SPELLING_ROWS[name] for name in arguments.names]
    results = survey.run([(row, number) for row in rows for number in range(len(row.cases))], arguments)
    slowdowns = [1 / result.ratio() for result in results if not result.failures]
    slow, failed = sum(slowdown > TARGET for slowdown in slowdowns), len(results) - len(slowdowns)
    print(f"Of {len(results)} spellings, {slow} take over {TARGET} times the usual one's time, and {failed} failed.\n")
    print(survey.table(results, "Time over the usual", lambda ratio: 1 / ratio))
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
