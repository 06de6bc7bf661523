"""Why a mutant survives.

That it survives shows that, on these launches, other synchronisation orders every pair of accesses that meet. What the
instruction was for is read from the code that follows it.
"""

from __future__ import annotations

import re

from .mutants import Mutant
from .trial import Subject

_ACCESS = re.compile(
    r"(?<![\w.])(?:(?:ld|st)(?:\.(?!param)|matrix)|atom\.|red\.|cp\.\S*global|\w+\.mma|tensormap\.|ret\b|bra \$)\S*"
)
_PURPOSES = [  # the mutant's kind, and the next access after it
    ("shrink", "", "The ring has a slot to spare: it never goes round, or another wait comes before the slot's reuse."),
    ("wgmma.fence", "", "Threads have used no register of the product since the last fence. ptxas may still want one."),
    ("tcgen05.fence", "", "No other warp's access to tensor memory depends on this fence alone."),
    (r"bulk.wait_group$", "", "It orders bulk stores to global memory that might overlap, and here do not."),
    ("bar.sync", r"^atom\.(release|acq_rel)", "It releases stores to other programs, which do not read them."),
    ("bar.sync", r"^(ld|st|atom|red)\S*\.global", "It orders global accesses that might meet, and here do not."),
    ("", "^ret", "It settles a team's barriers or signals before the end, when nothing more depends on them."),
    ("try_wait", "", "Its phase is one that passes at once, or that another wait has shown to be over."),
    ("", "", "A later wait, fence or barrier comes before every access that this one protects."),
]


def reason_for(subject: Subject, mutant: Mutant) -> str:
    found = _ACCESS.search(subject.ptx.split("\n", mutant.line)[-1])
    if found and found[0].startswith("bra"):  # the end of a loop
        found = _ACCESS.search(subject.ptx, subject.ptx.index(f"{found[0][4:-1]}:"))
    access = found[0] if found else ""
    return next(why for kind, then, why in _PURPOSES if re.search(kind, mutant.kind) and re.search(then, access))
