"""The report's claims: a few estimates, each pooled over experiments, with a joint error rate of 5%.

To add one, write a function decorated with `@claim` that selects the comparisons to pool, and list a new
module below. Its row of the `claims` table, its correction and its row in the report follow from that.
"""

from tts_async.pipeline.analysis.claims import forks, mixing, scaling, scores, stuck, switches
from tts_async.pipeline.analysis.claims.claim import Claim

# A claim must come after the one that it `requires`.
CLAIMS = {
    member.name: member
    for module in (forks, stuck, mixing, scaling, scores, switches)
    for member in vars(module).values()
    if isinstance(member, Claim)
}
