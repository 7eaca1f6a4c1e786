"""One log format for the server and its workers."""

import logging


def configure_logging() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("worldsvc").setLevel(logging.INFO)
    logging.getLogger("huggingface_hub").propagate = False  # It prints its own warnings.
