"""Clients of the session protocol, sync and asyncio. They do not import torch."""

from worldsvc.client.asynchronous import AsyncClient, AsyncSession, AsyncStream
from worldsvc.client.blocking import Client, Session, Stream
from worldsvc.client.chunk import Chunk
from worldsvc.client.control.controllers import AsyncController, Controller
from worldsvc.protocol.errors import ServiceError

__all__ = [
    "AsyncClient",
    "AsyncController",
    "AsyncSession",
    "AsyncStream",
    "Chunk",
    "Client",
    "Controller",
    "ServiceError",
    "Session",
    "Stream",
]
