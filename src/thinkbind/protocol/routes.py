"""`Route`: the properties of a Messages request that its URL determines."""

from typing import Literal, NamedTuple, TypeAlias

from thinkbind.protocol.platforms import PlatformName

DialectName: TypeAlias = Literal["anthropic", "bedrock", "converse", "vertex"]


class Route(NamedTuple):
    """The platform, dialect and operation of a request. The default is `POST /v1/messages` on the Claude API."""

    platform: PlatformName = "anthropic"
    dialect: DialectName = "anthropic"
    counts_tokens: bool = False
    model: str | None = None  # set if the path names the model and the body does not
    stream: bool | None = None  # set if the path selects streaming and the body does not
