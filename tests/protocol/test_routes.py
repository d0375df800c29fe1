"""Parsing of request paths."""

import pytest

from thinkbind.protocol.dialects import parse_route, refine_route
from thinkbind.protocol.routes import Route

VERTEX = "/v1/projects/p/locations/l/publishers/anthropic/models"


@pytest.mark.parametrize(
    ("path", "route"),
    [
        ("/v1/messages", Route()),
        ("/messages/count_tokens", Route(counts_tokens=True)),
        ("/anthropic/v1/messages", Route("mantle")),
        ("/model/us.m-v1:0/invoke-with-response-stream", Route("bedrock", "bedrock", model="us.m-v1:0", stream=True)),
        ("/model/arn:a/b/converse", Route("converse", "converse", model="arn:a/b", stream=False)),
        (f"{VERTEX}/m@1:rawPredict", Route("vertex", "vertex", model="m@1", stream=False)),
        (f"{VERTEX}/count-tokens:rawPredict", Route("vertex", "vertex", counts_tokens=True)),
        ("/v1/messages/batches", None),
    ],
)
def test_parse_route_identifies_platform_and_dialect(path, route):
    assert parse_route(path) == route


@pytest.mark.parametrize(
    ("path", "model", "host", "platform"),
    [
        ("/anthropic/v1/messages", "anthropic.claude-mythos-5-1", "", "mantle"),
        ("/anthropic/v1/messages", "us.anthropic.claude-mythos-5-1-v1:0", "127.0.0.1:4000", "mantle"),
        ("/anthropic/v1/messages", "claude-mythos-5-1", "bedrock-mantle.us-east-1.api.aws", "mantle"),
        ("/anthropic/v1/messages", "claude-mythos-5-1", "", "foundry"),
        ("/anthropic/v1/messages", "anthropic/claude-mythos-5-1", "gateway.example.test", "foundry"),
        ("/anthropic/v1/messages/count_tokens", "claude-mythos-5-1", "", "foundry"),
        ("/anthropic/v1/messages", "anthropic.deployment", "resource.services.ai.azure.com:443", "foundry"),
        ("/v1/messages", "anthropic.claude-mythos-5-1", "", "anthropic"),
        ("/model/m/converse", "m", "", "converse"),
    ],
)
def test_refine_route_distinguishes_mantle_from_foundry(path, model, host, platform):
    route = parse_route(path)
    refined = refine_route(route, model, host)
    assert refined == route._replace(platform=platform)
    assert refine_route(refined, model, host) == refined
