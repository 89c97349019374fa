"""Which cases of the published datasets are one person under two names."""

import re

#: These cases of LiTS are 3Dircadb's patients 1 to 20. The Decathlon's liver task is LiTS, with the same numbers.
FROM_IRCADB = range(28, 48)
_TWINS = {f"ircadb_{n:02d}": f"lits_{case:03d}" for n, case in enumerate(FROM_IRCADB, 1)}


def patient_of(case: str) -> str:
    if decathlon := re.fullmatch(r"liver_(0|[1-9][0-9]{0,2})", case):
        return f"lits_{int(decathlon[1]):03d}"
    return _TWINS.get(case, case)
