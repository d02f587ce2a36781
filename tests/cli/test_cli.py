import csv
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ascjax
from ascjax import recipes
from ascjax.cli.flags import COMMANDS, parse
from ascjax.system import outputs
from ascjax.workflows import benchmark
from ascjax.workflows.timing import timed
from tests.support import cli, flags, small, tone, write, write_classes, write_dcase
from tools import settings_page

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_help_loads_no_jax():
    code = "import sys, ascjax.main as m; m.main(['train', '-h']); sys.exit('jax' in sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "--holdout" in result.stdout and "fusion_mfb" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config=fusion --data=nowhere", "'nowhere' does not exist"),
        ("--config=fusion --data=", "needs a value after --data="),
        ("--config=fussion", "Did you mean 'fusion'"),
        ("--config=fusion --config.train.epoch=1", "Did you mean 'train.epochs'"),
        ("--config=fusion --dta=x", "Unknown command line flag 'dta'"),
        ("train --config=fusion folder", "does not take 'folder'"),
        ("predcit", "Did you mean 'predict'"),
        ("evaluate --model=x", "needs --data"),
        ("predict --model=nowhere a.wav", "There is no model in nowhere"),
        ("predict --model=x --by=city a.wav", "does not take --by"),
        ("evaluate --model=a --model=b --data=x", "takes --model once"),
        ("--config=fusion --workdir=gs://bucket/run", "is an address"),
        ("fetch tau2020", "Did you mean"),
    ],
)
def test_a_mistake_is_one_message(arguments, message, capsys):
    assert cli(*arguments.split()) == 1
    output = capsys.readouterr()
    assert output.out == "" and output.err.startswith("error: ") and message in output.err


def test_a_tilde_is_the_home_folder():
    assert parse(["fetch", "--output=~/sets"]).flags.output == str(Path.home() / "sets")


def test_odd_file_names_and_a_failed_prediction_spoil_no_output(trained, tmp_path):
    odd = write(tmp_path / "in/a.wav", tone(300)).rename(tmp_path / os.fsdecode(b"in/caf\xe9.wav"))
    command = "predict", f"--model={trained}", f"--output={tmp_path}/out.csv"
    assert (cli(*command, odd), cli(*command, tmp_path / "typo.wav")) == (0, 1)
    assert b"caf\xe9.wav,low," in (tmp_path / "out.csv").read_bytes()


def test_the_demo_says_that_it_is_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    changes = {"train.epochs": 2, "audio.max_frequency": None}  # The birds lie above 4 kHz.
    assert cli("--config=spectrogram", *flags(small("spectrogram") | changes)) == 0
    output = capsys.readouterr()
    assert "synthetic" in output.out and "--data=FOLDER" in output.err
    metrics = json.loads((tmp_path / "runs/demo-spectrogram/metrics.json").read_text())
    assert metrics["clip"]["accuracy"] > 0.4


def test_predict_answers_for_the_good_files_and_then_fails(trained, tmp_path, capsys):
    write(tmp_path / "a.wav", tone(300))
    (tmp_path / "b.wav").touch()
    write(tmp_path / "deep/c.FLAC", tone(2400))
    assert cli("predict", f"--model={trained}", tmp_path) == 1
    output = capsys.readouterr()
    header, *rows = csv.reader(output.out.splitlines())
    assert header == ["filename", "label", "high", "low", "mid"]
    assert [row[1] for row in rows] == ["low", "high"] and "b.wav is empty" in output.err
    assert sum(map(float, rows[0][2:])) == pytest.approx(1)


def test_predicts_other_outputs(trained, tmp_path, capsys):
    command = "predict", f"--model={trained}", write(tmp_path / "a.wav", tone(300))
    assert cli(*command, "--format=dcase") == 0
    assert capsys.readouterr().out.splitlines()[1].startswith("a.wav\tlow\t")
    assert cli(*command, "--embeddings", f"--output={tmp_path}/a.json") == 0
    assert len(json.loads((tmp_path / "a.json").read_text())[0]["embedding"]) == 16
    assert cli(*command, "--timeline", "--smooth=1", f"--plot={tmp_path}/a.png") == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [(x["start"], x["end"]) for x in rows] == [
        ("0.0", "0.24"),
        ("0.24", "0.48"),
        ("0.48", "0.72"),
    ]
    assert len({row["low"] for row in rows}) == 1
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_compare_gives_each_models_own_score_and_no_interval_from_six_clips(
    trained, tones, tmp_path
):
    other, output = ROOT / "tests/fixtures/format1/fusion", tmp_path / "result.json"
    data = write_classes(tmp_path / "new", clips=2, seed=4)
    for _ in range(2):  # The second replaces the first.
        assert (
            cli("compare", f"--model={trained},{other}", f"--data={data}", f"--output={output}")
            == 0
        )
    first, second = (ascjax.evaluate(x, data)["segment"]["log_loss"] for x in (trained, other))
    result = json.loads(output.read_text())["segment"]["log_loss"]
    assert result["difference"] == pytest.approx(second - first) and result["interval"] is None


def test_silence_has_no_label_except_in_dcases_format(trained, tmp_path, capsys):
    command = "predict", f"--model={trained}", write(tmp_path / "-0abc.wav", np.zeros(4000))
    texts = []
    for form in ("csv", "json", "dcase"):
        assert cli(*command, f"--format={form}") == 0
        texts.append(capsys.readouterr().out)
    assert "abc.wav,,0." in texts[0] and '"label": null, "reason": "silent"' in texts[1]
    assert re.search(r"\n-0abc\.wav\t(high|low|mid)\t", texts[2])


def test_a_command_replaces_its_own_output_and_nothing_else(trained, tones, tmp_path, capsys):
    run, clip = shutil.copytree(trained, tmp_path / "run"), write(tmp_path / "a.wav", tone(300))
    (tmp_path / "list.csv").write_text("filename,label,start,end\na.wav,low,0.1,0.5\n")
    for name in ("photo.png", "mine.onnx", "report.html", "run.json"):
        (tmp_path / name).write_text("mine")
    predict = "predict", f"--model={run}", clip
    writers = [
        predict,
        ("check", f"--data={tones}"),
        ("describe", "--config=spectrogram", *flags(small("spectrogram"))),
    ]
    targets = clip, tmp_path / "list.csv", *run.glob("*.*sv"), *run.glob("**/*.json")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for command in [
        *((*writer, f"--output={target}") for writer in writers for target in targets),
        (*predict, f"--plot={clip}"),
        (*predict, f"--plot={tmp_path}/photo.png"),
        ("benchmark", "--config=fusion", f"--output={run}/metrics.json"),
        ("export", f"--model={run}", f"--output={tmp_path}/mine.onnx"),
        ("--config=fusion", f"--data={tones}", f"--workdir={tmp_path}"),
    ]:
        assert cli(*command) == 1 and capsys.readouterr().err.startswith("error: "), command
    assert before == {path: path.read_bytes() for path in before}
    (tmp_path / "run.json").unlink()
    assert cli("evaluate", f"--model={run}", f"--data={tones}", f"--output={tmp_path}") == 1
    assert "holds report.html" in capsys.readouterr().err
    forms = "--format=dcase", "--format=json", "--timeline", "--embeddings", "--format=csv"
    assert [cli(*predict, form, f"--output={tmp_path}/out") for form in forms] == [0] * 5
    (tmp_path / "out").write_text((tmp_path / "out").read_text().replace(".wav,low", ".wav,mid"))
    assert cli(*predict, f"--output={tmp_path}/out") == 1  # A corrected table is a manifest.
    for index, writer in 2 * list(enumerate(writers)):
        assert cli(*writer, f"--output={tmp_path}/{index}.json") == 0
    for suffix in 2 * ["pdf", "png", "svg"]:
        assert cli(*predict, f"--plot={tmp_path}/plot.{suffix}") == 0
    assert (tmp_path / "plot.pdf").read_bytes().startswith(b"%PDF")


def test_an_official_split_passes_the_check_with_its_flaw_stated(tmp_path, capsys):
    rows = ["slice_file_name,fsID,start,end,salience,fold,classID,class"]
    for fold in (1, 2):
        write(tmp_path / f"audio/fold{fold}/7-3-0-{fold}.wav", tone(300, seed=fold))
        rows.append(f"7-3-0-{fold}.wav,7,58.5,62.5,1,{fold},3,dog_bark")
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata/UrbanSound8K.csv").write_text("\n".join(rows))
    assert cli("check", f"--data={tmp_path}", "--holdout=fold=2") == 0
    assert "both sides of the official split (1)\n  recording 7" in capsys.readouterr().out


def test_check_finds_each_fault(tmp_path):
    data, output = write_dcase(tmp_path / "dev"), tmp_path / "check.json"
    assert cli("check", f"--data={data}") == 0
    clips = sorted(data.glob("audio/high-lyon-*"))
    clips[0].write_text("x")
    write(clips[1], np.zeros(800))
    write(clips[2], np.clip(9 * tone(440, rate=16_000), -1, 1), 16_000)
    shutil.copyfile(clips[3], clips[-1])
    assert cli("check", f"--data={data}", "--holdout=location=lyon-003", f"--output={output}") == 1
    report = json.loads(output.read_text())
    assert [len(found) for found in report["errors"].values()] == [1, 1]
    assert [len(found) for found in report["warnings"].values()] == [1, 1, 1, 2, 0]
    assert report["by"]["city"]["milan"] == pytest.approx({"clips": 24, "hours": 24 * 0.72 / 3600})


@pytest.mark.slow
def test_benchmark(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "_TRAINING_SECONDS", 0.01)
    monkeypatch.setattr(benchmark, "timed", lambda function, _=0: timed(function, 0.01))
    options = (
        f"--output={tmp_path}/b.json",
        f"--trace={tmp_path}/trace",
        *flags(small("spectrogram")),
    )
    assert cli("benchmark", "--config=spectrogram", *options) == 0
    rows = json.loads((tmp_path / "b.json").read_text())["train"]
    assert [row["devices"] for row in rows] == [2, 1]
    assert rows[0]["projected_seconds"] == pytest.approx(
        6 * 86_460 / rows[0]["segments_per_second"]
    )
    reached = json.loads((tmp_path / "b.json").read_text())["segments_per_second_on_files"]
    assert reached["train_loop"] > reached["train_start_to_end"] > 0 and len(reached) == 4
    outputs.claim_file(tmp_path / "b.json", "benchmark")
    assert list(tmp_path.glob("trace/**/*.xplane.pb"))


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [block for page in PAGES for block in pattern.findall(page.read_text("utf-8"))]


def test_the_docs_commands_parse_and_name_real_settings():
    lines = "\n".join(blocks("sh")).replace("\\\n", " ").splitlines()
    commands = [
        found[1] for line in lines if (found := re.search(r"(?:^|bin/|srun )ascjax (.*)", line))
    ]
    assert len(commands) > 20
    for command in commands:
        call = parse(shlex.split(command, comments=True))
        if call.command == "study" and call.flags.config != "my_study.py":
            recipes.recipe(recipes.study(call.flags.config).variants[0].recipe).override(
                call.overrides
            )
        elif call.flags.config and not call.flags.config.endswith(".py"):
            recipes.recipe(call.flags.config).override(call.overrides)


def test_the_docs_list_every_setting():
    page = (ROOT / "docs/configuration.md").read_text("utf-8")
    settings = {key for name in recipes.shipped_names() for key in ascjax.recipe(name).flat()}
    assert [name for name in settings if f"`{name}`" not in page] == []
    assert page.endswith(settings_page.generated()), "Run python -m tools.settings_page."


@pytest.mark.slow
def test_the_quick_start_and_the_python_examples_run(tones, tmp_path, monkeypatch, own_registry):
    """As written, but with the shipped recipes shrunk."""
    monkeypatch.chdir(tmp_path)
    for name in ("recordings", "new"):
        shutil.copytree(tones, name)
    write(tmp_path / "street.wav", tone(300, 3))
    load = recipes._run

    def shrunk(source, folder, kind):
        found, name = load(source, folder, kind)
        return (found.override(small(name, base=found)) if kind is ascjax.Config else found), name

    monkeypatch.setattr(recipes, "_run", shrunk)
    page = (ROOT / "docs/quick-start.md").read_text("utf-8")
    for command in re.findall(r"^ascjax (.*)", page, re.MULTILINE):
        assert cli(*shlex.split(command, comments=True)) == 0, command
    for code in blocks("python"):
        exec(code, scope := {})
        if "get_config" in scope:
            assert isinstance(scope["get_config"](), ascjax.Config | recipes.Study)


def test_help_has_defaults_and_examples_and_a_bad_choice_lists_the_good_ones(capsys):
    for name, command in COMMANDS.items():
        assert parse([name, *command.example.split()]).command == name
    assert cli("describe", "--help") == cli("--version") == 0
    shown = capsys.readouterr().out
    assert "default is 10." in shown and "Example: ascjax describe" in shown
    assert shown.endswith(f"ascjax {ascjax.__version__}\n")
    assert cli("describe", "--config=fusion", "--config.model.fusion=mean") == 1
    assert "Choose from: sum, concat, mfb." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "old", "new"), [("a.json", '"low",', '"mid",'), ("a.csv", "v,low", "v,")]
)
def test_a_corrected_prediction_is_kept(trained, tmp_path, name, old, new):
    clip, path = write(tmp_path / "a.wav", tone(300)), tmp_path / name
    command = "predict", f"--model={trained}", clip, f"--output={path}"
    assert cli(*command) == cli(*command) == 0 and old in path.read_text()
    path.write_text(corrected := path.read_text().replace(old, new))
    assert cli(*command) == 1 and path.read_text() == corrected
