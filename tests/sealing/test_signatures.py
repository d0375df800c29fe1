"""The signature format. The vectors represent stored conversations, which every release must still open."""

import json
import shutil
from base64 import b64decode, b64encode
from pathlib import Path

import msgspec
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from hypothesis import given
from hypothesis import strategies as st
from support import make_text_block, make_user_message

from thinkbind.binding.models import load_rules
from thinkbind.binding.parser import RequestParser
from thinkbind.binding.runs import find_modified_run
from thinkbind.binding.state import Account, ValidationContext
from thinkbind.binding.validator import BindingValidator
from thinkbind.sealing import KeyRing, SealedThinking, Sealer

TEST_DIRECTORY = Path(__file__).parent
VECTORS = json.loads((TEST_DIRECTORY / "vectors.json").read_text())
VALID_SIGNATURE = next(vector["signature"] for vector in VECTORS["valid"] if vector["type"] == "thinking")


@pytest.fixture(scope="module")
def sealer(tmp_path_factory):
    return Sealer(KeyRing(Path(shutil.copy(TEST_DIRECTORY / "ring.json", tmp_path_factory.mktemp("ring")))))


def validate_history(sealer, body):
    rules = load_rules()
    request = RequestParser(serving=True).parse(json.dumps(body).encode())
    context = ValidationContext(
        rules.get_model("claude-fable-5-1"), Account("ann"), True, request.system.digest, request.tools
    )
    return BindingValidator(rules, sealer.lookup_binding).validate(request.history, context)


@pytest.mark.parametrize("vector", VECTORS["valid"], ids=lambda vector: vector["type"])
def test_valid_vector_opens_with_the_sealer_and_the_documented_format(sealer, vector):
    kind = vector["type"]
    signature = vector["signature"]
    opened = sealer.open_compaction(signature) if kind == "compaction" else sealer.open_thinking(kind, signature)
    assert opened == msgspec.msgpack.decode(bytes.fromhex(vector["plaintext"]), type=type(opened))

    token = b64decode(signature)
    [secret] = [key.secret for key in sealer.ring.keys if key.id == token[1:5].hex()]
    plaintext = AESGCMSIV(secret).decrypt(token[5:17], token[17:], token[:5] + f"simulator:{kind}".encode())
    assert plaintext.hex() == vector["plaintext"]


@pytest.mark.parametrize("vector_name", VECTORS["invalid_as_thinking"])
def test_invalid_vector_does_not_open(sealer, vector_name):
    assert sealer.open_thinking("thinking", VECTORS["invalid_as_thinking"][vector_name]) is None


def test_stored_conversation_is_still_valid(sealer):
    state = validate_history(sealer, VECTORS["conversation"])
    assert (state.mismatches, state.depth) == ([], 3)


def test_signature_without_a_recorded_run_is_never_part_of_a_modified_run(sealer):
    thinking = {"type": "thinking", "thinking": "", "signature": VALID_SIGNATURE}
    messages = [
        {
            "role": "assistant",
            "content": [thinking, thinking, {"type": "tool_use", "id": "t", "name": "a", "input": {}}],
        },
        make_user_message({"type": "tool_result", "tool_use_id": "t"}),
    ]
    history = RequestParser(serving=True).parse(json.dumps({"messages": messages}).encode()).history
    assert find_modified_run(history, sealer.lookup_binding, load_rules().get_model("claude-opus-5")) is None


def test_any_changed_byte_is_rejected(sealer):
    token = b64decode(VALID_SIGNATURE)
    for index in range(len(token)):
        changed = token[:index] + bytes([token[index] ^ 1]) + token[index + 1 :]
        assert sealer.open_thinking("thinking", b64encode(changed).decode()) is None


@given(st.text(), st.integers(-4, 400), st.characters())
def test_only_the_unmodified_signature_opens(sealer, reasoning, index, character):
    payload = SealedThinking(sealer.open_thinking("thinking", VALID_SIGNATURE).binding, reasoning)
    signature = sealer.seal("thinking", payload)
    assert sealer.open_thinking("thinking", signature) == payload
    assert signature != sealer.seal("thinking", payload)
    index %= len(signature)
    changed = signature[:index] + character + signature[index + 1 :]
    assert changed == signature or sealer.open_thinking("thinking", changed) is None


def test_non_canonical_base64_is_rejected(sealer):
    for reasoning in ("", "a", "ab"):  # each length of padding
        signature = sealer.seal(
            "thinking", SealedThinking(sealer.open_thinking("thinking", VALID_SIGNATURE).binding, reasoning)
        )
        last_index = len(signature.rstrip("=")) - 1
        changed = signature[:last_index] + chr(ord(signature[last_index]) + 1) + signature[last_index + 1 :]
        assert sealer.open_thinking("thinking", changed) is None


def test_signature_size_does_not_grow_with_the_history(sealer):
    def measure_signature(turns):
        messages = [make_user_message("Go on."), {"role": "assistant", "content": [make_text_block("Yes.")]}] * turns
        return len(
            sealer.seal(
                "thinking",
                SealedThinking(validate_history(sealer, {"messages": messages}).build_thinking_binding(), ""),
            )
        )

    assert measure_signature(5000) <= measure_signature(10) + 4 < 500  # the count of blocks takes two more bytes
