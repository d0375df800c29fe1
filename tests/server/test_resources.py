"""Files, batches and models, through the official SDK."""

import asyncio
from base64 import b64decode

import anthropic
import pytest
from support import make_user_message

from thinkbind.protocol import betas


def test_uploaded_file_reaches_the_model(chat, backend):
    file = chat.client.beta.files.upload(
        file=("trips/時刻表.txt", b"9:00 Kyoto", "text/plain"), expires_in_seconds=3600
    )
    assert (file.filename, file.size_bytes) == ("時刻表.txt", 10)
    assert (file.expires_at - file.created_at).total_seconds() == pytest.approx(3600)
    chat.messages = [make_user_message({"type": "document", "source": {"type": "file", "file_id": file.id}}, "When?")]
    chat.add_turn()
    assert chat.get_transformations() == []
    assert b64decode(backend.list_blocks("document")[0]["source"]["data"]) == b"9:00 Kyoto"
    chat.client.beta.files.delete(file.id)
    assert chat.expect_error()["message"] == f"File not found: {file.id}"
    with pytest.raises(anthropic.BadRequestError, match="expires_in_seconds"):
        chat.client.beta.files.upload(file=b"x", expires_in_seconds=5)


def test_files_can_be_deleted_while_they_are_listed(chat_factory, server_url):
    files = chat_factory(server_url, key="lister").client.beta.files
    ids = [files.upload(file=b"x").id for _ in range(5)]
    assert {file.id for file in files.list(ids=[*ids[:2], "file_none"])} == set(ids[:2])
    assert list(files.list(scope_id="session")) == []
    assert [files.delete(file.id).id for file in files.list(limit=2)] == ids[::-1]
    assert list(files.list()) == []


@pytest.mark.parametrize(
    ("key", "default_transformation"), [("new", "thinking_dropped"), ("legacy", "thinking_mismatch_allowed")]
)
def test_batch_items_are_validated_by_mismatch_behavior(chat_factory, server_url, key, default_transformation):
    def make_edited_params(behavior):
        thinking = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": behavior}}
        return {"system": "New.", "thinking": thinking}

    chat = chat_factory(server_url, key=key)
    chat.add_turn()
    chat.betas.append(betas.FALLBACK)
    batch = chat.batches.create_batch(
        {},
        make_edited_params(None),
        make_edited_params("drop_block"),
        make_edited_params("error"),
        {"fallbacks": "default"},
    )
    *succeeded, refused, with_fallback = chat.batches.wait_for_results(batch)
    changes = [[entry.type for entry in result.message.input_transformations] for result in succeeded]
    assert changes == [[], [default_transformation], ["thinking_dropped"]]
    assert "bound to a different conversation" in refused.error.error.message
    assert with_fallback.error.error.message == "fallbacks: not supported in a batch"


def test_batches_are_paged_and_deleted(chat_factory, server_url):
    batches = chat_factory(server_url, key="pager").batches
    ids = [batches.create_batch({}) for _ in range(5)]
    assert [batch.id for batch in batches.api.list(limit=2)] == ids[::-1]
    assert [batch.id for batch in batches.api.list(limit=2, before_id=ids[0]).data] == [ids[2], ids[1]]
    batches.wait_for_results(ids[0])
    assert batches.api.delete(ids[0]).message_batch_id == ids[0]
    with pytest.raises(anthropic.NotFoundError):
        batches.api.retrieve(ids[0])


def test_cancel_skips_items_that_have_not_started(chat, backend, monkeypatch):
    is_blocked = [True]
    generate_reply = backend.generate_reply

    async def generate_when_unblocked(generation_request, emit):
        while is_blocked:
            await asyncio.sleep(0.01)
        return await generate_reply(generation_request, emit)

    monkeypatch.setattr(backend, "generate_reply", generate_when_unblocked)
    monkeypatch.setattr(backend, "is_remote", True)
    batch = chat.batches.create_batch(*[{}] * 10)
    with pytest.raises(anthropic.BadRequestError, match="has not ended"):
        chat.batches.api.delete(batch)
    assert chat.batches.api.cancel(batch).processing_status == "canceling"
    is_blocked.clear()
    outcomes = [result.type for result in chat.batches.wait_for_results(batch)]
    assert outcomes[4:] == ["canceled"] * 6
    assert chat.batches.api.retrieve(batch).request_counts.canceled == outcomes.count("canceled")


def test_models_are_listed_and_retrieved(chat):
    ids = [model.id for model in chat.client.beta.models.list(limit=3)]
    assert ids == [model.id for model in chat.client.models.list(limit=1000)]
    assert "claude-fable-5-1" in ids
    assert not chat.client.beta.models.retrieve("claude-haiku-4-5").capabilities.compaction.supported
    with pytest.raises(anthropic.NotFoundError):
        chat.client.models.retrieve("claude-none")
