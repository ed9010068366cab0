import os
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from mlflow import MlflowClient
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from conftest import CLASSES, LANGUAGE, wait_for


class Server:
    """`mlflow server` on a loopback port. It keeps its data when it is killed and started again."""

    def __init__(self, folder):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.folder, self.uri, self.process = folder, f"http://127.0.0.1:{self.port}", None

    def start(self):
        stores = ["--backend-store-uri=sqlite:///store.db", "--artifacts-destination=artifacts"]
        command = [
            Path(sys.executable).with_name("mlflow"),
            "server",
            "--host=127.0.0.1",
            f"--port={self.port}",
            "--workers=1",
        ]
        environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.process = subprocess.Popen([*command, *stores], cwd=self.folder, env=environment, start_new_session=True)
        wait_for(self.answers, 240)

    def answers(self):
        assert self.process.poll() is None
        with suppress(OSError), urllib.request.urlopen(f"{self.uri}/health", timeout=5):
            return True

    def kill(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def runs(self, experiment):
        client = MlflowClient(self.uri)
        found = client.get_experiment_by_name(experiment)
        return {run.info.run_name: run for run in client.search_runs([found.experiment_id])} if found else {}

    def curve(self, run, name):
        return sorted(
            (point.step, point.value) for point in MlflowClient(self.uri).get_metric_history(run.info.run_id, name)
        )

    def artifacts(self, run):
        return {file.path for file in MlflowClient(self.uri).list_artifacts(run.info.run_id)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("mlflow"))
    server.start()
    # The client finds artifacts through the global address.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", server.uri)
        yield server
    server.kill()


def track(scratch, server, experiment):
    scratch.environment |= {"MLFLOW_TRACKING_URI": server.uri, "MLFLOW_EXPERIMENT_NAME": experiment}


def own_curve(scratch, run, name):
    return [(epoch["epoch"], epoch[name]) for epoch in scratch.epochs(run)]


@contextmanager
def held_training(scratch, words):
    """The run goes on only while its steps are read, as they overfill the pipe."""
    with scratch.start(f"{words} --set train.batch_size=1 --set train.patience=0 --step-log /dev/stdout") as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_run_arrives_whole_and_goes_on_when_it_is_resumed(scratch, server):
    track(scratch, server, "a run's & more")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], [*identity, "commit", "-qm", "Begin", "--allow-empty"]):
        subprocess.run(["git", *command], cwd=scratch.path, check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=scratch.path, text=True).strip()
    for epochs in (2, 3):
        result = scratch.json(f"train classify {CLASSES} --set train.epochs={epochs} --out run --resume")
        (run,) = server.runs("a run's & more").values()
        assert run.info.status == "FINISHED" and run.data.tags["mlflow.source.git.commit"] == commit
        assert (run.data.params["model.cell"], run.data.params["train.epochs"]) == ("gru", "2")
        assert server.curve(run, "valid_loss") == own_curve(scratch, "run", "valid_loss")
        assert run.data.metrics["test_loss"] == result["test"]["loss"]
    assert run.data.tags["refrain.now.train.epochs"] == "3"

    assert server.artifacts(run) >= {"report.html", "loss.svg", "weights.safetensors"}
    assert not server.artifacts(run) & {"test.txt", "checkpoint.safetensors"}
    (scratch.path / "copy").mkdir()
    MlflowClient(server.uri).download_artifacts(run.info.run_id, "", str(scratch.path / "copy"))
    assert scratch.lines("predict copy joy") == scratch.lines("predict run joy")
    assert (scratch.path / "copy/report.html").read_bytes() == (scratch.path / "run/report.html").read_bytes()


def test_a_search_has_its_trials_nested(scratch, server):
    track(scratch, server, "search")
    result = scratch.json(f"tune bow-mlp {CLASSES} --set train.epochs=2 --over model.activation=relu,tanh --out search")
    runs = server.runs("search")
    parent, best = runs.pop("search"), Path(result["run"]).name
    assert runs.keys() == {"trial-1", "trial-2"} and "report.html" in server.artifacts(parent)
    assert parent.info.status == "FINISHED" and parent.data.metrics["test_loss"] == result["test"]["loss"]
    assert parent.data.params["best.model.activation"] == runs[best].data.params["model.activation"]
    for name, run in runs.items():
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id and run.info.status == "FINISHED"
        assert ("test_loss" in run.data.metrics) == (name == best) and "weights.safetensors" in server.artifacts(run)


def test_more_figures_than_one_request_takes_are_sent_later_and_once(scratch, server):
    scratch.run(f"train bow-mlp {CLASSES} --set train.epochs=120 --set train.patience=0 --out run")
    track(scratch, server, "later")
    assert not server.runs("later")
    scratch.run("send run run")
    (scratch.path / "run").rename(scratch.path / "moved")
    scratch.run("send moved")
    (run,) = server.runs("later").values()
    assert (
        server.curve(run, "train_loss") == own_curve(scratch, "moved", "train_loss")
        and len(scratch.epochs("moved")) == 120
    )


def test_a_server_that_is_killed_costs_nothing(scratch, server):
    track(scratch, server, "killed")
    with held_training(scratch, f"train char-lm {LANGUAGE} --set train.epochs=6 --out run") as process:
        while not (scratch.path / "run/metrics.jsonl").exists():
            assert process.stdout.readline()
        run = wait_for(lambda: (run := server.runs("killed").get("run")) and run.data.metrics and run)
        assert run.info.status == "RUNNING" and process.poll() is None
        server.kill()
        _, said = process.communicate(timeout=120)
    server.start()
    assert process.returncode == 0 and "refrain send run" in said and (scratch.path / "run/result.json").exists()
    scratch.run("send run")
    (run,) = server.runs("killed").values()
    assert run.info.status == "FINISHED" and server.curve(run, "valid_loss") == own_curve(scratch, "run", "valid_loss")


def test_a_server_that_never_answers_costs_a_bounded_wait(scratch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        scratch.environment["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        printed, said = scratch.run("train naive-bayes --data moods.csv --out run")
    assert "accuracy" in printed and "too slow" in said


def test_tensorboard_reads_the_curves_and_follows_a_run(scratch):
    words, reader = f"train char-lm {LANGUAGE} --out run --resume", EventAccumulator(str(scratch.path / "run"))
    for epochs in (2, 3):
        scratch.run(f"{words} --set train.epochs={epochs}")
        reader.Reload()
        for tag, name in [
            ("loss/train", "train_loss"),
            ("accuracy/valid", "valid_accuracy"),
            ("training/learning_rate", "learning_rate"),
        ]:
            expected = [(epoch, pytest.approx(value)) for epoch, value in own_curve(scratch, "run", name)]
            assert [(point.step, point.value) for point in reader.Scalars(tag)] == expected and len(expected) == epochs
