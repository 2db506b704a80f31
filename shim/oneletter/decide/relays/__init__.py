"""Models that answer through a server of their own, held to our contract."""

from collections.abc import Callable

from oneletter.decide.backends import Backend
from oneletter.decide.relays.clef import Clef
from oneletter.decide.relays.jev import Jev
from oneletter.decide.relays.peer import Peer
from oneletter.decide.relays.relay import Relay
from oneletter.decide.relays.systemone import SystemOne
from oneletter.settings import Settings

_PEERS: dict[str, Callable[[Backend, Settings], Peer]] = {"systemone": SystemOne, "clef": Clef, "decide": Jev}


def open_relay(backend: Backend, settings: Settings) -> Relay:
    return Relay(_PEERS[backend.kind](backend, settings), settings)
