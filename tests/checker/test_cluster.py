"""`--scheduler`, against a two-worker Dask cluster and an S3 server, all on the loopback interface."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import boto3
import distributed
import msgspec
import pytest
from logs import RULES
from moto.server import ThreadedMotoServer
from random_logs import encode_records, generate_log, scatter_records

import thinkbind
from thinkbind.checker import check_files

STARTUP_TIMEOUT_SECONDS = 180


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A clean environment that directs S3 clients to a new server."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield {
        "HOME": str(tmp_path_factory.mktemp("home")),
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    server.stop()


@pytest.fixture(scope="module")
def log_directory(tmp_path_factory, environment):
    """A log of several partitions, which is also at `s3://fleet/pods`. One of its files is read in ranges."""
    directory = tmp_path_factory.mktemp("log") / "pods"
    scatter_records(generate_log(0, "batches", conversation_count=60), directory, 0)
    (directory / "large.jsonl").write_bytes(encode_records(generate_log(1, conversation_count=200)))
    client = boto3.Session("dummy", "dummy", region_name="us-east-1").client(
        "s3", endpoint_url=environment["AWS_ENDPOINT_URL"]
    )
    client.create_bucket(Bucket="fleet")
    for path in directory.iterdir():
        client.put_object(Bucket="fleet", Key=f"pods/{path.name}", Body=path.read_bytes())
    return directory


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, environment):
    """The address of a scheduler, and the processes of its two workers."""
    directory = tmp_path_factory.mktemp("cluster")
    scheduler_file = directory / "scheduler.json"
    with ExitStack() as stack:

        def start_node(node_class, **options):
            spec = json.dumps({"cls": f"distributed.{node_class}", "opts": {"host": "127.0.0.1", **options}})
            command = [sys.executable, "-m", "distributed.cli.dask_spec", "--spec", spec]
            process = stack.enter_context(
                subprocess.Popen(command, cwd=directory, env=environment, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            return process

        options = {"scheduler_file": str(scheduler_file), "dashboard": False, "dashboard_address": "127.0.0.1:0"}
        start_node("Scheduler", port=0, **options)
        workers = [start_node("Worker", nthreads=1, local_directory=str(directory), **options) for _ in range(2)]
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not (scheduler_file.exists() and scheduler_file.read_text().endswith("}")):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        address = json.loads(scheduler_file.read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, STARTUP_TIMEOUT_SECONDS)
        yield address, workers


def test_one_job_several_jobs_and_a_cluster_give_equal_reports(log_directory, environment, cluster):
    command = [sys.executable, "-m", "thinkbind", "check", "s3://fleet/pods", "--group-by", "team", "--format", "json"]
    processes = [
        subprocess.run([*command, *options], cwd=log_directory, env=environment, capture_output=True)
        for options in (["--jobs", "1"], ["--jobs", "2"], ["--scheduler", cluster[0]])
    ]
    assert [(process.returncode, process.stderr) for process in processes] == [(1, b"")] * 3
    reports = [json.loads(process.stdout) for process in processes]
    assert reports[0] == reports[1] == reports[2]
    assert reports[0]["requests"] > 1000
    assert any(finding["messages"] for finding in reports[0]["findings"])


def test_a_cluster_draws_the_same_html_from_a_relative_path(log_directory, environment, cluster):
    command = [sys.executable, "-m", "thinkbind", "check", "pod-0.jsonl", "pod-1.jsonl", "--format", "html"]
    pages = [
        subprocess.run([*command, *options], cwd=log_directory, env=environment, capture_output=True).stdout
        for options in ([], ["--scheduler", cluster[0]])
    ]
    assert pages[0] == pages[1]
    assert b"<svg" in pages[0]


def test_a_killed_worker_loses_no_finding(log_directory, cluster):
    address, workers = cluster

    @contextmanager
    def kill_worker_after_reading(phase, total):
        yield lambda amount: None
        if phase == "read":
            with distributed.Client(address, set_as_default=False) as client:
                spool_counts = {worker: len(keys) for worker, keys in client.has_what().items()}
                pid = client.run(os.getpid)[max(spool_counts, key=spool_counts.get)]
            assert max(spool_counts.values()) > 0
            next(worker for worker in workers if worker.pid == pid).kill()

    expected, _ = check_files([log_directory], RULES, jobs=1)
    report, _ = check_files([log_directory], RULES, scheduler=address, track_progress=kill_worker_after_reading)
    assert sum(worker.poll() is None for worker in workers) == 1
    assert len(report.findings) > 50
    assert msgspec.to_builtins(report) == msgspec.to_builtins(expected)


def test_a_missing_extra_is_named(log_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(thinkbind.ThinkbindError, match=r"pip install 'thinkbind\[cluster\]'"):
        thinkbind.check(log_directory, scheduler="tcp://127.0.0.1:1")


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("-", {"scheduler": "tcp://127.0.0.1:1"}, "cannot be used with <stdin>"),
        (__file__, {"scheduler": "tcp://127.0.0.1:1", "jobs": 2}, "cannot be used with --jobs"),
        (__file__, {"scheduler": "unknown://127.0.0.1:1"}, "cannot connect"),
    ],
)
def test_an_unusable_scheduler_is_a_usage_error(path, options, message):
    with pytest.raises(thinkbind.ThinkbindError, match=message):
        thinkbind.check(path, **options)
