"""Lending attention the part of a device's budget that no session needs."""

from collections.abc import Hashable

from worldsvc.diffusion.transformer.workspace import Workspace


class Lender:
    """It lends `lendable_bytes` to the workspace, less the bytes that sessions claim: hold, or have reserved."""

    def __init__(self, workspace: Workspace, lendable_bytes: int) -> None:
        self._workspace = workspace
        self._lendable = lendable_bytes
        self._ceiling = lendable_bytes
        self._claimed = 0
        self._suspensions: set[Hashable] = set()

    @property
    def lent_bytes(self) -> int:
        return self._workspace.borrowed_bytes

    def resize(self, lendable_bytes: int) -> None:
        self._lendable = self._ceiling = lendable_bytes
        self._lend()

    def claim(self, claimed: int) -> None:
        """Shrink the loan so that `claimed` bytes fit beside it.

        A claim below an earlier one does not enlarge the loan. Reservations come and go with each step, and the
        workspace would free and allocate its buffers each time.
        """
        self.reset_claim(max(self._claimed, claimed))

    def reset_claim(self, claimed: int) -> None:
        """Sessions have let go of memory for good, so it can be lent."""
        self._claimed = claimed
        if not claimed:  # Whatever made it back off may have gone too.
            self._ceiling = self._lendable
        self._lend()

    def suspend_for(self, reason: Hashable) -> None:
        """Take everything back until `resume_after`, for work whose memory has no reservation."""
        self._suspensions.add(reason)
        self._lend()

    def resume_after(self, reason: Hashable) -> None:
        self._suspensions.discard(reason)
        self._lend()

    def back_off(self) -> None:
        """What is lent now has proved too much. Lend at most half of it, until the device has no sessions."""
        self._ceiling = self.lent_bytes // 2
        self._lend()

    def _lend(self) -> None:
        spare = min(max(self._lendable - self._claimed, 0), self._ceiling)
        self._workspace.borrow(0 if self._suspensions else spare)
