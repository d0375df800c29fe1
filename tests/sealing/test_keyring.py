"""Creation, rotation, locking and reloading of the key ring."""

import errno
import os
import subprocess
import sys
import time

import pytest

from thinkbind.binding.records import Prefix, RecentBlockDigests, ThinkingBinding
from thinkbind.errors import ThinkbindError
from thinkbind.sealing import KeyRing, SealedThinking, Sealer

PAYLOAD = SealedThinking(
    ThinkingBinding("model", "account", True, Prefix(b"", b"", b""), b"", 0, b"", RecentBlockDigests()), "Because."
)


def seal_payload(ring):
    return Sealer(ring).seal("thinking", PAYLOAD)


def can_open(ring, signature):
    return Sealer(ring).open_thinking("thinking", signature) == PAYLOAD


def test_ring_persists_with_owner_only_permissions():
    ring = KeyRing()
    assert can_open(KeyRing(), seal_payload(ring))
    assert ring.path.stat().st_mode & 0o777 == 0o600
    ring.rotate_key()
    assert ring.path.stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in ring.path.parent.iterdir()) == ["keys.json", "keys.json.lock"]
    assert repr(ring.keys[0]) == f"RingKey({ring.keys[0].id})"


def test_concurrent_creation_yields_one_key():
    script = "from thinkbind.sealing import KeyRing; print(flush=True); input(); print(KeyRing().sealing_key.id)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    processes = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(4)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
    assert {process.communicate()[0].decode().strip() for process in processes} == {KeyRing().sealing_key.id}


def test_signatures_open_on_every_worker_after_rotation():
    ring = KeyRing()
    other_ring = KeyRing()
    before = seal_payload(other_ring)
    assert ring.rotate_key() == ring.sealing_key
    assert can_open(ring, before) and can_open(other_ring, seal_payload(ring))


def test_rotation_keeps_keys_added_by_other_processes():
    ring = KeyRing()
    other_ring = KeyRing()
    keys = [ring.sealing_key, ring.rotate_key(), other_ring.rotate_key()]
    assert KeyRing().keys == keys


def test_delayed_key_does_not_seal_yet():
    ring = KeyRing()
    assert ring.rotate_key(delay=600) != ring.sealing_key


def test_retired_key_stops_opening_on_every_worker():
    ring = KeyRing()
    other_ring = KeyRing()
    old = ring.sealing_key
    signature = seal_payload(ring)
    generation = other_ring.generation
    with pytest.raises(ThinkbindError, match="rotate first"):
        ring.retire_key(old.id)
    ring.rotate_key()
    ring.retire_key(old.id)
    with pytest.raises(ThinkbindError, match="has no key"):
        ring.retire_key(old.id)
    time.sleep(1.05)
    other_ring.refresh()
    assert not can_open(ring, signature) and not can_open(other_ring, signature)
    assert other_ring.generation > generation


def test_lock_excludes_other_processes_until_its_holder_is_killed():
    script = """
import os
from thinkbind.sealing import KeyRing
os.fsync = lambda descriptor: input("locked\\n")
KeyRing().rotate_key()
"""
    ring = KeyRing()
    first_key = ring.sealing_key
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"locked"  # it is blocked in the middle of its write
        with pytest.raises(ThinkbindError, match="another process"):
            ring.rotate_key()
        assert KeyRing().keys == [first_key]
        process.kill()
        process.wait()
    second_key = ring.rotate_key()
    assert KeyRing().keys == [first_key, second_key]


def test_import_and_rotation_work_without_posix_only_modules():
    script = """
import sys
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"]))
from thinkbind.sealing import KeyRing
print(KeyRing().rotate_key().id)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == KeyRing().keys[1].id


@pytest.mark.parametrize("file_content", [b"", b"\xff", b'{"version": 2}', b'{"version": 1, "keys": []}'])
def test_corrupt_file_is_not_overwritten_and_loaded_keys_stay_in_use(file_content):
    running_ring = KeyRing()
    running_ring.path.write_bytes(file_content)
    for operation in (KeyRing, running_ring.rotate_key):
        with pytest.raises(ThinkbindError, match="cannot read the key ring"):
            operation()
    assert running_ring.find_cipher(b"none") is None and can_open(running_ring, seal_payload(running_ring))
    assert running_ring.path.read_bytes() == file_content


def test_file_with_bom_and_crlf_loads():
    ring = KeyRing()
    ring.path.write_bytes(b"\xef\xbb\xbf" + ring.path.read_bytes().replace(b"\n", b"\r\n"))
    assert KeyRing().keys == ring.keys


def test_home_that_is_not_a_directory_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ThinkbindError, match="set THINKBIND_HOME"):
        KeyRing(tmp_path / "file" / "keys.json")


def test_keys_commands_rotate_retire_and_list(cli):
    first = KeyRing().sealing_key.id
    second = cli("keys", "rotate").stdout.split()[0]
    assert cli("keys", "retire", first).returncode == 0
    [listed] = cli("keys", "list").stdout.splitlines()[1:]
    assert listed.startswith(second) and listed.endswith("seals and opens")


def test_home_is_created_recursively_with_owner_only_permissions(tmp_path):
    assert KeyRing(tmp_path / "a" / "b" / "keys.json").path.parent.stat().st_mode & 0o777 == 0o700


def test_rotation_fails_if_the_directory_was_deleted():
    ring = KeyRing()
    ring.path.unlink()
    ring.path.parent.rmdir()
    with pytest.raises(ThinkbindError, match="cannot write the key ring"):
        ring.rotate_key()


def test_rotation_on_a_full_disk_fails_and_changes_nothing(monkeypatch):
    ring = KeyRing()
    synced_sizes = []

    def fail_fsync(descriptor):
        synced_sizes.append(os.fstat(descriptor).st_size)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(ThinkbindError, match="No space left"):
        ring.rotate_key()
    assert len(KeyRing().keys) == 1 and synced_sizes[0] > 0


def test_file_is_reloaded_at_most_once_a_second(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 100.0)
    ring = KeyRing()
    other_ring = KeyRing()
    new = ring.rotate_key()
    other_ring.refresh()
    assert other_ring.sealing_key != new
    monkeypatch.setattr(time, "monotonic", lambda: 101.0)
    other_ring.refresh()
    assert other_ring.sealing_key == new
