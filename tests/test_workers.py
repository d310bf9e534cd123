"""Real processes: crashes, hangs, kills and resumption, on this machine and on a local Ray."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import onnx
import psutil
import pytest
from PIL import Image

from tests import graphs
from tests.conftest import ROOT
from univbd_onnx.batch.cluster import on_ray
from univbd_onnx.batch.task import Task
from univbd_onnx.batch.workers import usable_cores
from univbd_onnx.core.options import Options

COUNT = 12


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "m").mkdir()
    for number in range(COUNT - 2):
        onnx.save(graphs.dense(w=graphs.dense_weights(seed=number)), tmp_path / f"m/{number}.onnx")
    onnx.save(graphs.backdoored(), tmp_path / "m/evil.onnx", save_as_external_data=True, location="evil.data")
    (tmp_path / "m/junk.onnx").write_text("junk")
    (tmp_path / "m/config.json").write_text(json.dumps({"label_names": list("abcdefghij")}))
    return tmp_path


def start(folder, *flags, env=None, first=()):
    command = [
        sys.executable,
        *first,
        ROOT / "cli.py",
        "scan",
        "m",
        "--range",
        0,
        1,
        "--alpha",
        0.01,
        "-o",
        "r.json",
        *flags,
    ]
    return subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        env=env,
        start_new_session=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def report(folder):
    return json.loads((folder / "r.json").read_text())["models"] if (folder / "r.json").exists() else []


def codes(folder):
    return [model["reason"]["code"] for model in report(folder)]


def until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def workers(pid):
    return [
        each
        for each in psutil.Process(pid).children(recursive=True)
        if alive(each) and "spawn_main" in str(each.cmdline())
    ]


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("harm", "code"), [(signal.SIGSEGV, "crashed"), (signal.SIGKILL, "crashed"), (None, "timeout")]
)
def test_a_lost_worker_costs_one_model(folder, harm, code):
    os.mkfifo(folder / "m/0_hangs.onnx")  # reading it never ends
    process = start(folder, "--jobs", 1, "--timeout", 100 if harm else 5)
    if harm:
        until(lambda: "no_outlier" in codes(folder))
        workers(process.pid)[0].send_signal(harm)
    assert process.wait() == 1
    assert codes(folder) == ["no_outlier", code, *["no_outlier"] * (COUNT - 3), "class_outlier", "not_onnx"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_ended_keeps_its_results_and_resumes(folder, ending):
    flags = "--jobs", 2, "--cache-dir", "cache"
    process = start(folder, *flags)
    until(lambda: "no_outlier" in codes(folder))
    children = psutil.Process(process.pid).children(recursive=True)
    (os.killpg if ending == signal.SIGINT else os.kill)(process.pid, ending)
    assert process.wait() == (-ending if ending == signal.SIGKILL else 128 + ending)
    until(lambda: not any(map(alive, children)))
    assert "Traceback" not in process.stderr.read()
    assert len(codes(folder)) == COUNT
    assert {"no_outlier", "interrupted"} <= set(codes(folder))
    if ending == signal.SIGKILL:
        assert start(folder, *flags).wait() == 1
        assert codes(folder) == [*["no_outlier"] * (COUNT - 2), "class_outlier", "not_onnx"]
        assert 0 < sum(model["cached"] for model in report(folder)) < COUNT
        again = start(folder, *flags, first=("-X", "importtime"))
        assert " torch\n" not in again.communicate()[1]
        assert (again.returncode, all(model["cached"] for model in report(folder))) == (1, True)


def test_the_cores_follow_a_containers_quota(monkeypatch):
    real_open, real_exists, quota = open, os.path.exists, "/sys/fs/cgroup/cpu.max"
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or real_exists(path))
    monkeypatch.setattr(
        "builtins.open",
        lambda path, *a, **k: io.StringIO("300000 100000") if path == quota else real_open(path, *a, **k),
    )
    assert usable_cores() == 3


@pytest.mark.parametrize(
    ("given", "node", "used"),
    [("h:6379", True, "h:6379"), ("h:6379", False, "ray://h:10001"), ("ray://h:1", False, "ray://h:1")],
)
def test_connecting_to_ray_from_inside_and_outside(monkeypatch, given, node, used):
    def init(address, **_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise ConnectionError(f"no answer from {address}")

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(init=init))
    monkeypatch.setitem(sys.modules, "grpc", SimpleNamespace())
    monkeypatch.setattr("univbd_onnx.batch.cluster._is_node", lambda: node)
    handler, tasks = signal.getsignal(signal.SIGTERM), [Task("m", Path("m"), Options())]
    [(_, result)] = on_ray(tasks, given, None, None)
    assert (result.reason.code, signal.getsignal(signal.SIGTERM)) == ("cluster_failed", handler)
    assert f"no answer from {used}." in result.reason.message
    monkeypatch.setitem(sys.modules, "grpc", None)
    [(_, result)] = on_ray(tasks, given, None, None)
    assert result.reason.code == ("cluster_failed" if node else "missing_extra")


@pytest.fixture
def cluster(tmp_path_factory):
    """Ray on loopback, with one pretended GPU. Given a cluster file, it does not ask which cloud it is in."""
    home = tmp_path_factory.mktemp("h")
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    env = os.environ | {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
    env |= {"GRPC_ENABLE_FORK_SUPPORT": "0"}  # with gRPC's fork handlers, the server for a Ray Client can die at birth
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_server(("127.0.0.1", 0)) as second:
        port, client_port = probe.getsockname()[1], second.getsockname()[1]
    flags = (
        f"--head --block --node-ip-address=127.0.0.1 --port={port} --num-cpus=2 --num-gpus=1 --include-dashboard=false"
    )
    command = [Path(sys.executable).with_name("ray"), "start", *flags.split(), "--object-store-memory=200000000"]
    command += [f"--ray-client-server-port={client_port}"] if find_spec("grpc") else []
    head = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        assert any("runtime started" in line for line in head.stdout)
        yield f"127.0.0.1:{port}", head.pid, env, f"ray://127.0.0.1:{client_port}"
    finally:
        for process in [*psutil.Process(head.pid).children(recursive=True), head]:
            if process is head or alive(process):
                process.kill()


def test_ray_gives_the_local_results_although_a_worker_is_killed(folder, cluster):
    address, head, env, _ = cluster
    (folder / "clean/a").mkdir(parents=True)
    for number, picture in enumerate((255 * graphs.noise(40, 8, 8, 3)).byte().numpy()):
        Image.fromarray(picture).save(folder / f"clean/a/{number}.png")
    assert start(folder, "--images", "clean", "--jobs", 2).wait() == 1
    local = report(folder)
    (folder / "r.json").unlink()

    process = start(folder, "--images", "clean", "--ray", address, env=env)
    until(lambda: set(codes(folder)) - {"interrupted"})
    [worker] = workers(head)  # the one GPU lets one task run at a time
    assert worker.environ()["CUDA_VISIBLE_DEVICES"] == "0"
    worker.parent().kill()
    assert process.wait() == 1, process.stderr.read()
    assert not alive(worker)
    timeless = {"seconds": 0, "scanned_at": None}
    assert [model | timeless for model in report(folder)] == [model | timeless for model in local]


@pytest.mark.parametrize("outside", [False, True])
def test_sigterm_keeps_the_results_of_a_run_on_ray(folder, cluster, outside):
    if outside:
        pytest.importorskip("grpc")
    address, _, env, client_address = cluster
    process = start(folder, "--ray", client_address if outside else address, "--jobs", 1, env=env)
    until(lambda: set(codes(folder)) - {"interrupted"})
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM, process.stderr.read()
    assert set(codes(folder)) == {"no_outlier", "interrupted"}
