import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.calibration.simulate import honest
from oneletter.bench.results import Hardware, Manifest, ResultRow, manifest_path
from oneletter.policy.estimators import softmax
from oneletter.policy.profile import load_profile
from tests.support.commands import command

PROFILE = Path(__file__).parents[1] / "samples/profile-v1.json"


def rows(kind, count, labels, overconfidence):
    random = np.random.default_rng(len(labels))
    gold = random.integers(len(labels), size=count)
    for index, p in enumerate(softmax(overconfidence * honest(random, gold, len(labels), 1.2))):
        probs = dict(zip(labels, p.tolist(), strict=True))
        expected = int(gold[index]) if kind == "score" else labels[gold[index]]
        yield ResultRow(
            task_id=f"{kind}-{len(labels)}-{index}",
            ok=True,
            question_type=kind,
            labels=labels,
            expected=expected,
            probs=probs,
        )


def bench_run(folder, fingerprint="f1", **settings):
    run = [
        *rows("choice", 300, ["a", "b", "c"], 3),
        *rows("choice", 300, ["a", "b", "c", "d", "e"], 3),
        *rows("noul", 300, ["no", "yes"], 1),
        *rows("score", 30, ["0", "1", "2"], 3),
    ]
    path = folder / "run.jsonl"
    path.write_bytes(b"".join(row.to_line() + b"\n" for row in run))
    Manifest(
        **dict.fromkeys(["dataset_hash", "requests_hash", "endpoint", "requested_model", "started_utc"], "x"),
        **dict.fromkeys(["concurrency", "timeout_s", "n_planned"], 1),
        method="readout",
        fingerprint=fingerprint,
        server={"model": "clerk", "settings": settings},
        hardware=Hardware.detect(None),
    ).write(path)
    return path


def temperatures(run, *more):
    return command("temperatures", run, "--out", run.with_name("profile.json"), *more)


def test_a_temperature_is_kept_only_with_enough_rows_and_a_clear_gain(tmp_path, capsys):
    assert temperatures(bench_run(tmp_path), "--json") == 0
    profile, printed = load_profile(tmp_path / "profile.json"), json.loads(capsys.readouterr().out)
    assert profile.temperatures == {"choice": pytest.approx(3, rel=0.15)}
    assert (profile.model, profile.fingerprint) == ("clerk", "f1")
    assert printed["choice"]["log_loss_after"] < printed["choice"]["log_loss_before"]


def test_temperatures_join_a_profile_for_the_same_model_only(tmp_path, capsys):
    assert temperatures(bench_run(tmp_path), "--base", PROFILE) == 0
    joined = load_profile(tmp_path / "profile.json")
    assert (joined.questions, list(joined.temperatures)) == (load_profile(PROFILE).questions, ["choice"])
    assert temperatures(bench_run(tmp_path, "f2"), "--base", PROFILE) == 2
    assert "against one server" in capsys.readouterr().err


def test_calibrated_questions_are_not_overwritten(tmp_path, capsys):
    (tmp_path / "profile.json").write_bytes(PROFILE.read_bytes())
    assert temperatures(bench_run(tmp_path)) == 2
    assert "--base" in capsys.readouterr().err
    assert (tmp_path / "profile.json").read_bytes() == PROFILE.read_bytes()


def test_a_run_that_is_already_corrected_or_of_an_unknown_model_is_refused(tmp_path, capsys):
    run = bench_run(tmp_path, profile="abc")
    assert temperatures(run) == 2
    assert "already corrected" in capsys.readouterr().err
    manifest_path(run).unlink()
    assert temperatures(run) == 2
    assert "fingerprint" in capsys.readouterr().err
