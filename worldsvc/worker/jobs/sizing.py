"""How much of the sessions' budget a job takes while it runs."""

import torch

from worldsvc.protocol.jobs import JobRequest
from worldsvc.worker.models.startup import ReadyModels

_NEGLIGIBLE_BYTES = 32 << 20  # The margin beside every default budget is many times this.


def bytes_to_reserve(request: JobRequest, ready: ReadyModels, device: torch.device) -> int:
    loaded = ready.models[request.model]
    modes = loaded.description.modes
    working = ready.planned_working[request.model]
    peak = loaded.model.job_bytes(request)
    if peak is None:
        peak = working + max((loaded.model.session_bytes(mode, {}) for mode in modes), default=0)
    if not modes:  # No step uses its working memory, which the budget leaves free.
        peak -= working
    budget = ready.budgets[str(device)]
    if peak > budget:  # Then it also counts on the memory that the budget was not given.
        peak = min(peak - ready.unbudgeted_bytes, budget)
    return peak if peak > _NEGLIGIBLE_BYTES else 0
