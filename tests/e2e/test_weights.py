"""Weights from a real S3 server and a real OCI registry, and through a real proxy."""

import json
import os
import re
from pathlib import Path

import pytest

from devcluster.common import MODEL_VARIABLE, NODE_ADDRESS
from tests.e2e import servers
from tests.e2e.cluster import manifest
from tests.e2e.servers import PASSWORD, REGISTRY, USER
from tests.e2e.traffic import client
from tests.support.artifacts import docker_config, files_of, oras_layers
from tests.support.certificates import Certificates
from tests.support.process import arriero, refusal

SOURCES = {"s3": "s3://models/smollm2", "oci": f"oci://{REGISTRY}/team/smollm2:v1"}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"), NODE_ADDRESS)


@pytest.fixture(scope="module")
def files():
    return files_of(Path(os.environ[MODEL_VARIABLE]))


@pytest.fixture(scope="module")
def s3(tmp_path_factory, certificates):
    with servers.s3_server(tmp_path_factory.mktemp("s3"), certificates) as bucket:
        yield bucket


@pytest.fixture(scope="module")
def bucket(s3, registry, chart, files):
    """The S3 server holds back writes for its first 15 s, so all else is set up meanwhile."""
    for name, content in files.items():
        s3("models").put(f"smollm2/{name}", content)
    return s3


@pytest.fixture(scope="module")
def registry(tmp_path_factory, certificates, files):
    with servers.registry_server(tmp_path_factory.mktemp("registry"), certificates) as process:
        process.digest = servers.push("team/smollm2", "v1", oras_layers(files), certificates)
        yield process


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    with servers.proxy_server(tmp_path_factory.mktemp("proxy")) as process:
        yield process


@pytest.fixture(scope="module")
def chart_flags(certificates):
    return [
        f"--set=runtime.proxy.https={servers.PROXY_URL}",
        f"--set-file=runtime.caBundle={certificates.ca}",
    ]


def s3_keys(password=PASSWORD, endpoint=servers.S3_URL):
    keys = {"AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": f"{password}\n"}
    return keys | {"AWS_ENDPOINT_URL": endpoint}


def put_secrets(ns, password):
    login = {".dockerconfigjson": docker_config(REGISTRY, USER, password)}
    kinds = {"s3": ("Opaque", s3_keys(password)), "oci": ("kubernetes.io/dockerconfigjson", login)}
    for name, (kind, keys) in kinds.items():
        secret = {"kind": "Secret", "metadata": {"name": name}, "type": kind, "stringData": keys}
        ns.apply({"apiVersion": "v1", **secret})


def apply(ns, name, source):
    spec = {"model": {"source": source}, "credentialsSecretRef": {"name": name}}
    small = {"limits": {"maxTotalTokens": 512}, "resources": {"requests": {"cpu": "300m"}}}
    ns.apply(manifest(name, spec | small))


def test_pods_serve_from_both_once_their_credentials_are_right(ns, bucket, registry, proxy):
    put_secrets(ns, "wrong-password")
    for name, source in (SOURCES | {"absent": SOURCES["oci"]}).items():
        apply(ns, name, source)
    assert "credentialsSecretRef" in ns.wait_for("absent", "Stalled", "SecretNotFound")
    ns.kubectl("delete", "aisvc", "absent")
    for name in SOURCES:
        message = ns.wait_for(name, "Stalled", "CredentialsRejected")
        assert "credentialsSecretRef" in message
        assert "wrong-password" not in message

    put_secrets(ns, PASSWORD)
    ns.kubectl("delete", "jobs", "--all")  # Spares the wait for the next try.
    for name in SOURCES:
        ns.wait_for(name, "Ready", "Serving")
        question = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
        answer = client(ns, name).post("/v1/completions", json=question | {"model": name})
        assert "Paris" in answer.json()["choices"][0]["text"]
        assert PASSWORD not in ns.kubectl("logs", f"deployment/{name}")

    pods = json.dumps(ns.find("pods"))
    assert f"--revision={registry.digest}" in pods
    assert re.search(r"--revision=[0-9a-f]{40}", pods)
    readers = re.findall(r'^(\S+) .*"GET /v2/team/smollm2/', registry.log, re.M)
    assert set(readers) == {servers.PROXY_SOURCE}


@pytest.fixture
def inspect(tmp_path):
    """`arriero inspect` as a plain process, with an empty cache each time."""

    def inspect(source, *flags, run=arriero, **variables):
        cache = tmp_path / str(len(list(tmp_path.iterdir())))
        cache.mkdir()
        variables |= {"ARRIERO_CACHE_DIR": cache, "AWS_METADATA_ENDPOINT": servers.S3_URL}
        return run("inspect", source, "--json", *flags, env=variables)

    return inspect


def test_s3_over_tls_through_the_proxy_is_pinned(inspect, bucket, proxy, certificates, files):
    variables = s3_keys(endpoint=servers.S3_TLS_URL) | {"HTTPS_PROXY": servers.PROXY_URL}
    variables |= {"NO_PROXY": "", "no_proxy": "", "ARRIERO_CA_BUNDLE": certificates.ca.read_text()}
    report = inspect(SOURCES["s3"], **variables)
    assert report.returncode == 0, report.stderr
    proxy.wait_for(f"CONNECT {NODE_ADDRESS}:8334")

    bucket("models").put("smollm2/config.json", files["config.json"] + b"\n")
    pin = f"--revision={json.loads(report.stdout)['revision']}"
    assert "is no longer as in revision" in inspect(SOURCES["s3"], pin, run=refusal, **variables)


def test_what_the_s3_server_refuses(inspect, bucket):
    bucket("public").put("README.md", b"No weights.")
    anonymous = {"AWS_ENDPOINT_URL": servers.S3_URL}
    assert "no credentials were found" in inspect(SOURCES["s3"], run=refusal, **anonymous)
    assert "has no safetensors" in inspect("s3://public", run=refusal, **anonymous)
    assert "grant s3:ListBucket" in inspect("s3://private", run=refusal, **s3_keys())
