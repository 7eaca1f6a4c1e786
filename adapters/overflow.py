"""Ending a one-shot job whose numbers have overflowed. They would give a black picture."""

from torch import Tensor

from worldsvc.sdk import ServiceError


def check_finite(tensor: Tensor, where: str) -> None:
    if not tensor.isfinite().all():
        problem = f"the result is not finite {where}: try another --dtype, less guidance, or no LoRA"
        raise ServiceError("job_failed", problem)
