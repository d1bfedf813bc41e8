"""Puts two accesses that are not ordered into words."""

from typing import NamedTuple

from mosaic_sim.checks.findings import Checks, Finding
from mosaic_sim.checks.opcodes import Stream
from mosaic_sim.ptx.errors import Site

# By a part of the instruction. The first match holds.
_KINDS = {
    "tcgen05.mma": "an MMA",
    "tcgen05.shift": "a shift",
    "tcgen05.ld": "a load",
    "tcgen05.st": "a store",
    "wgmma": "a wgmma",
    "st.async": "an asynchronous store",
    "red.async": "an asynchronous reduction",
    "try_cancel": "a try_cancel",
}
# When each kind of access is over.
_ENDS = {
    None: "a copy is under way until a wait on its mbarrier returns",
    Stream.WARP: "only a barrier orders the accesses of different warps",
    Stream.TENSOR_CORE: "a tcgen05.mma or cp is under way until the mbarrier of a later "
    "tcgen05.commit completes",
    Stream.BULK_STORE: "a bulk copy may read its source until cp.async.bulk.wait_group returns",
    Stream.COPY: "a cp.async is under way until it is waited for",
    Stream.WGMMA: "a wgmma may read its operands until wgmma.wait_group returns",
    Stream.TMEM_LOAD: "a tcgen05.ld is under way until tcgen05.wait::ld returns",
    Stream.TMEM_STORE: "a tcgen05.st is under way until tcgen05.wait::st returns",
}
_SCOPES = (
    "an mbarrier makes a store visible to another block only if both the arrival and the wait "
    "have .cluster scope, and the default is .cta"
)


class Side(NamedTuple):
    stream: Stream | None
    # None if it is not known who issued the operation.
    warp: str | None
    is_write: bool
    site: Site

    @property
    def agent(self) -> str:
        if self.warp and self.stream is Stream.WARP:
            return self.warp
        kind = next((kind for part, kind in _KINDS.items() if part in self.site.text), "a copy")
        return f"{kind} by {self.warp}" if self.warp else kind

    @property
    def verb(self) -> str:
        if "tcgen05.dealloc" in self.site.text:
            return "frees"
        return "writes" if self.is_write else "reads"

    def __str__(self) -> str:
        return f"{self.agent} {self.verb}"


class Wording(NamedTuple):
    """Each text is a format, of the access `now`, the cell `where` and the access `then`."""

    rule: str
    message: str
    because: str = ""
    note: str = "{then} it here"
    help: str | None = None

    def report(self, checks: Checks, now: Side, where: str, then: Side, **more: object) -> None:
        fields = {"now": now, "where": where, "then": then, "end": _ENDS[then.stream], **more}
        message, because, note = (
            text.format_map(fields) for text in (self.message, self.because, self.note)
        )
        finding = Finding(self.rule, message, [(note, then.site)])
        finding.help = self.help
        checks.report(finding, now.site, because=because or None)


RACE = Wording(
    "race",
    "{now} {where}, and nothing orders that with {then.agent}, which {then.verb} it",
    "{end}",
)
UNPIPELINED_MMAS = Wording(
    "race",
    "{now} {where}, and can overtake {then.agent}, which {then.verb} it: their accumulators "
    "differ, {mmas[1]} after {mmas[0]}",
    "one tcgen05.mma follows another only if both have the same accumulator and shape, or after "
    "a wait for a tcgen05.commit",
)
NARROW_WAIT = Wording(
    "race",
    "{now} {where} after a wait at CTA scope, which is too narrow to acquire what "
    "{then.agent} has stored there",
    _SCOPES,
    help="wait with mbarrier.try_wait.acquire.cluster, or store with st.async",
)
NARROW_SCOPE = Wording(
    "narrow-scope",
    "{now} {where}, which {then.agent} has stored and handed over only at CTA scope",
    _SCOPES,
)
MISSING_PROXY_FENCE = Wording(
    "missing-proxy-fence",
    "{now} {where} with no proxy fence since {then.agent} wrote it",
    note="it is written here",
)
MISSING_CANCEL_FENCE = Wording(
    "missing-cancel-fence",
    "{now} {where} with no proxy fence since {then.agent} read the last response",
    "a response is written through the async proxy",
    note="it is read here",
)
MISSING_TCGEN05_FENCE = Wording(
    "missing-tcgen05-fence",
    "{now} {where}, but no barrier since {then.agent} orders the tensor cores",
    "a barrier orders tcgen05 operations only between tcgen05.fence::before_thread_sync, which "
    "tcgen05.commit implies, and tcgen05.fence::after_thread_sync",
)
