"""An agent with its own URL and key. Its arguments are the URL, then the HTTP clients with which it edits a prompt."""

import asyncio
import json
import subprocess
import sys
import urllib.request

URL = sys.argv[1]
HEADERS = {"x-api-key": "own-secret-key", "origin": "https://app.example.test", "content-type": "application/json"}
NODE_FETCH = """
const [url, headers, body] = process.argv.slice(1);
fetch(url, {method: "POST", headers: JSON.parse(headers), body}).then(reply => reply.text()).then(console.log);
"""
NODE_HTTPS = """
const [url, headers, body] = process.argv.slice(1);
require("https").request(url, {method: "POST", headers: JSON.parse(headers)}, r => r.pipe(process.stdout)).end(body);
"""


def post_with_urllib(body):
    return urllib.request.urlopen(urllib.request.Request(f"{URL}/v1/messages", body.encode(), HEADERS)).read()


def post_with_httpx(body):
    import httpx

    return httpx.post(f"{URL}/v1/messages", content=iter([body.encode()]), headers=HEADERS).text


def post_with_requests(body):
    import requests

    return requests.post(f"{URL}/v1/messages", body, headers=HEADERS).text


def post_with_aiohttp(body):
    import aiohttp

    async def post_body():
        async with aiohttp.ClientSession(trust_env=True) as session:
            return await (await session.post(f"{URL}/v1/messages", data=body, headers=HEADERS)).text()

    return asyncio.run(post_body())


def post_with_boto3(body):
    import boto3

    fields = json.loads(body) | {"anthropic_version": "bedrock-2023-05-31"}
    model = f"us.anthropic.{fields.pop('model')}"
    client = boto3.client("bedrock-runtime", endpoint_url=URL)
    return client.invoke_model(modelId=model, body=json.dumps(fields))["body"].read()


def post_with_curl(body):
    return subprocess.check_output(["curl", "-sS", "-H", "Expect: 100-continue", "-d", body, f"{URL}/v1/messages"])


def post_with_node_fetch(body):
    return subprocess.check_output(["node", "-e", NODE_FETCH, f"{URL}/v1/messages", json.dumps(HEADERS), body])


def post_with_node_https(body):
    return subprocess.check_output(["node", "-e", NODE_HTTPS, f"{URL}/v1/messages", json.dumps(HEADERS), body])


for client_name in sys.argv[2:]:
    messages = []
    for system in ("Be brief.", "Be kind."):
        messages.append({"role": "user", "content": f"Hello from {client_name}."})
        request = {"model": "claude-fable-5-1", "max_tokens": 2000, "system": system, "messages": messages}
        reply = json.loads(globals()[f"post_with_{client_name}"](json.dumps(request)))
        messages.append({"role": "assistant", "content": reply["content"]})
