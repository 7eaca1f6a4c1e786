"""The route `/`, where the model decides the dialect."""

from worldsvc.protocol.description import Description
from worldsvc.server.sockets.lingbot import LingBotConnection
from worldsvc.server.sockets.robot import OpenPiConnection, RobotConnection


class RootConnection(OpenPiConnection):
    @classmethod
    def _dialect_for(cls, model: Description) -> type[RobotConnection]:
        return LingBotConnection if model.family == "lingbot_va" else OpenPiConnection
