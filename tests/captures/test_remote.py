"""Reading URLs, against an S3 server on the loopback interface."""

import gzip
import json
import os
import sys

import boto3
import pytest
import s3fs
from log_encoders import ENCODERS, build_bedrock_record, encode_lines, make_exchanges
from logs import RULES
from moto.server import ThreadedMotoServer

from thinkbind.checker import check_files
from thinkbind.errors import ThinkbindError

EDITED = make_exchanges(edit_request=lambda request, turn: request.update(system=f"Day {turn // 4}"))


@pytest.fixture(scope="module")
def s3_client():
    """A client of a server with the bucket `logs`. The environment directs every other client to that server."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket="logs")
        yield client
        s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.mark.parametrize("url", ["s3://logs/pods", "s3://logs/pods/", "s3://logs/pods/*"])
def test_a_prefix_is_read_as_a_directory(s3_client, cli, url):
    s3_client.put_object(Bucket="logs", Key="pods/a/1.gz", Body=gzip.compress(encode_lines(EDITED[:2])))
    s3_client.put_object(Bucket="logs", Key="pods/2.parquet", Body=ENCODERS["parquet"](EDITED[2:]))
    s3_client.put_object(Bucket="logs", Key="pods/notes.txt", Body=b"Notes")
    aws_variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    report = json.loads(cli("check", "--format", "json", url, env=aws_variables).stdout)
    assert (report["requests"], report["problems"], report["skipped_files"]) == (5, [], ["s3://logs/pods/notes.txt"])
    assert report["findings"][0]["source"] == "s3://logs/pods/2.parquet"


def test_a_remote_archive_is_read(s3_client):
    s3_client.put_object(Bucket="logs", Key="run.eval", Body=ENCODERS["inspect"](EDITED))
    assert check_files(["s3://logs/run.eval"], RULES)[0].outcome == "edit"


def test_a_presigned_url_is_named_without_its_query(s3_client):
    s3_client.put_object(Bucket="logs", Key="signed.jsonl", Body=encode_lines(EDITED))
    url = s3_client.generate_presigned_url("get_object", {"Bucket": "logs", "Key": "signed.jsonl"})
    assert check_files([url], RULES)[0].findings[0].source == url.partition("?")[0]


def test_a_bedrock_body_is_fetched_from_s3(s3_client, tmp_path):
    records = [*map(build_bedrock_record, EDITED)]
    body = gzip.compress(json.dumps(records[4]["input"]["inputBodyJson"]).encode())
    records[4]["input"] = {"inputBodyS3Path": "s3://logs/data/1_input.json.gz"}
    (tmp_path / "log").write_bytes(encode_lines(records))
    report = check_files([tmp_path / "log"], RULES)[0]
    assert (report.exit_status, report.problems[0].line) == (2, 5)
    assert "inputBodyS3Path" in report.problems[0].message
    s3_client.put_object(Bucket="logs", Key="data/1_input.json.gz", Body=body)
    assert check_files([tmp_path / "log"], RULES)[0].outcome == "edit"


@pytest.mark.parametrize("url", ["s3://logs/missing", "s3://missing/log", "unknown://logs/log"])
def test_a_missing_url_is_an_error(s3_client, url):
    with pytest.raises(ThinkbindError, match=url):
        check_files([url], RULES)


def test_a_missing_remote_extra_is_named(s3_client, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec.core", None)
    with pytest.raises(ThinkbindError, match=r"thinkbind\[remote\]"):
        check_files(["s3://logs/pods"], RULES)
