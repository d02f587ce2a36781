"""The command line's grammar: commands, their flags, config overrides and help."""

import os
import textwrap
from dataclasses import dataclass

from absl import flags

from ascjax.errors import UserError, suggestion
from ascjax.system.files import local_path


@dataclass(frozen=True)
class Command:
    """Flags' names are separated by spaces. `operand` is what may follow the command."""

    summary: str
    example: str
    required: str = ""
    optional: str = ""
    operand: str = ""

    @property
    def flags(self) -> list[str]:
        plugin = ["plugin"] if {"config", "model"} & set(self.required.split()) else []
        return [*self.required.split(), *self.optional.split(), *plugin, "cache_dir"]


_RUNS = "workdir skip_bad_files distributed coordinator num_processes process_id"
COMMANDS = {
    "train": Command(
        "Train, evaluate and save (the default). Run it again to resume. With no --data, a demo.",
        "--config=pretrained --data=recordings",
        "config",
        f"data holdout {_RUNS}",
    ),
    "evaluate": Command(
        "Score a model or an ensemble on test clips.",
        "--model=runs/a --data=recordings --robustness --output=results",
        "model data",
        "output holdout robustness microphones without skip_bad_files",
    ),
    "predict": Command(
        "Classify files and folders, or with the path -, WAV or raw audio from a pipe.",
        "--model=runs/a day.flac --events --plot=day.png",
        "model",
        "output format events counts min_seconds timeline overlap smooth plot top embeddings "
        "always_answer without sample_rate channels",
        "PATH...",
    ),
    "compare": Command(
        "Test whether two models differ by more than chance.",
        "--model=runs/a,runs/b --data=recordings",
        "model data",
        "output holdout skip_bad_files",
    ),
    "crossval": Command(
        "Test on each fold in turn, and list the clips whose labels may be wrong.",
        "--config=compact --data=recordings --folds=5",
        "config data",
        f"folds by {_RUNS}",
    ),
    "study": Command(
        "Train a recipe or its variants with several seeds, and compare them.",
        "--config=compact --data=recordings --vary=model.width=16,32,64",
        "config data",
        f"vary seeds holdout {_RUNS}",
    ),
    "benchmark": Command(
        "Measure throughput on this machine.",
        "--config=fusion --batch_sizes=32,128",
        "config",
        "output batch_sizes precisions segments trace",
    ),
    "describe": Command(
        "List a recipe's layers, parameters and MACs.",
        "--config=compact --classes=15",
        "config",
        "output classes",
    ),
    "check": Command("Audit a data set.", "--data=recordings", "data", "output holdout"),
    "fetch": Command(
        "Download a DCASE data set, or list them.", "tau2020-mobile", "", "output", "[NAME]"
    ),
    "export": Command(
        "Write an .onnx or .stablehlo model.",
        "--model=runs/a --output=model.onnx --whole",
        "model output",
        "whole int8 data holdout always_answer",
    ),
    "submit": Command(
        "Write a DCASE entry, in the form of 2020's Task 1a or 2021's Task 1b.",
        "--model=runs/a --data=EVALUATION_SET --label=Name_Lab_task1a_1",
        "model data label",
        "task development output",
    ),
    "cache": Command(
        "List the cache of decoded audio and compiled programs.", "--clear", "", "clear"
    ),
}


def _define() -> flags.FlagValues:
    values = flags.FlagValues()
    for name, text in {
        "config": "A shipped recipe's or study's name, or a Python file with get_config().",
        "data": "A data set's folder, a folder of class folders, or a manifest.",
        "workdir": "Where the run goes. The default is runs/CONFIG-DATA.",
        "output": "The file or folder to write.",
        "holdout": "COLUMN=VALUE: test on these clips, and train on the rest.",
        "by": "The column whose values are held out in turn, such as city, device or fold.",
        "cache_dir": "Where decoded audio and compiled programs go, if not in your cache.",
        "plot": "A PNG, PDF or SVG file for the timeline of one recording, or for --counts.",
        "without": "A branch to remove: a fusion model's waveform or spectrogram.",
        "microphones": "A folder of real impulse responses to add to --robustness.",
        "vary": "NAME=A,B,C: train with each value of one setting. Put ; between lists.",
        "trace": "A folder for a profiler trace.",
        "label": "The entry's label, such as Name_Lab_task1a_1.",
        "development": "The development set, whose test results go in the entry.",
        "coordinator": "HOST:PORT of process 0. Implies --distributed.",
    }.items():
        flags.DEFINE_string(name, None, text, values)
    for name, text in {
        "model": "Runs' folders, separated by commas, or yamnet for AudioSet's classes.",
        "plugin": "Python files that define networks, views or augmentations, separated by commas.",
        "seeds": "Seeds, separated by commas. The default is the study's own, or 0,1,2.",
        "batch_sizes": "Batch sizes to time, separated by commas.",
        "precisions": "Precisions to time: float32, mixed or both.",
    }.items():
        flags.DEFINE_list(name, [], text, values)
    for name, text in {
        "skip_bad_files": "Leave out files that cannot be decoded.",
        "timeline": "Give a row for each window.",
        "embeddings": "Add each file's embedding.",
        "always_answer": "Give a label even for audio that is unlike the training audio.",
        "robustness": "Also score the clips as other recorders would have given them.",
        "events": "Give a row for each stretch of one label.",
        "whole": "Take a recording of any length, and give the answer that predict would.",
        "int8": "Store and run the learned layers in 8 bits, calibrated on --data.",
        "distributed": "Join the other hosts of a Slurm job or a TPU pod.",
        "clear": "Empty the cache.",
    }.items():
        flags.DEFINE_boolean(name, False, text, values)
    flags.DEFINE_enum(
        "format",
        None,
        ["csv", "json", "audacity", "raven", "dcase"],
        "The default is csv, or as --output is named.",
        values,
    )
    counts = "Count the events of each class in each hour or day, by the recorders' clocks."
    flags.DEFINE_enum("counts", None, ["hour", "day"], counts, values)
    flags.DEFINE_enum("task", None, ["1a", "1b"], "The task, which --label also names.", values)
    flags.DEFINE_float("overlap", 0, "The share by which windows overlap.", 0, 0.95, values)
    flags.DEFINE_float("smooth", 0, "Average the timeline over this many seconds.", 0, None, values)
    shortest = "The shortest event. The default follows the length of the training clips."
    flags.DEFINE_float("min_seconds", None, shortest, 0, None, values)
    raw = "The rate of raw 16-bit little-endian samples, in a pipe or a .pcm or .raw file."
    flags.DEFINE_integer("sample_rate", None, raw, 1, None, values)
    flags.DEFINE_integer("channels", 1, "The channels of raw samples.", 1, 64, values)
    flags.DEFINE_integer("folds", None, "Make this many folds of whole recordings.", 2, 200, values)
    top = "List only this many likeliest classes, or with 0 all. For yamnet the default is 5."
    flags.DEFINE_integer("top", None, top, 0, None, values)
    flags.DEFINE_integer("classes", 10, "The number of classes.", 2, None, values)
    flags.DEFINE_integer("segments", 86_460, "The training set to project for.", 1, None, values)
    flags.DEFINE_integer(
        "num_processes", None, "How many processes share the run.", 1, None, values
    )
    flags.DEFINE_integer("process_id", None, "This process's number, from 0.", 0, None, values)
    return values


@dataclass(frozen=True)
class Invocation:
    command: str
    flags: flags.FlagValues
    operands: list[str]
    overrides: dict[str, str]


def parse(arguments: list[str]) -> Invocation:
    values, overrides, rest, words = _define(), {}, ["ascjax"], iter(arguments)
    for word in words:
        if word.startswith("--config."):
            name, equals, value = word.removeprefix("--config.").partition("=")
            overrides[name] = value if equals else next(words, "")
        elif word.startswith("--"):  # --cache-dir means --cache_dir
            name, equals, value = word[2:].partition("=")
            # Shells leave the tilde in --output=~/x alone.
            value = os.path.expanduser(value)  # noqa: PTH111 (a Path would rewrite other values)
            rest.append(f"--{name.replace('-', '_')}{equals}{value}")
        else:
            rest.append(word)
    try:
        operands = values(rest)[1:]
    except flags.Error as error:
        raise UserError(f"{error}\nSee `ascjax --help`.") from None
    name = operands.pop(0) if operands else "train"
    if name not in COMMANDS:
        raise UserError(f"There is no command {name!r}. {suggestion(name, COMMANDS)}")
    command, given = COMMANDS[name], [flag for flag in values if values[flag].present]
    problems = [
        *(f"needs --{flag}" for flag in command.required.split() if flag not in given),
        *(f"needs a value after --{x}=" for x in given if values[x].value in ("", [])),
        *(f"takes --{x} once, with commas in a list" for x in given if values[x].present > 1),
        *(f"does not take --{flag}" for flag in given if flag not in command.flags),
        *(f"does not take --config.{key}" for key in overrides if "config" not in command.flags),
        *(f"does not take {operand!r}" for operand in operands if not command.operand),
    ]
    if problems:
        raise UserError(f"`ascjax {name}` {problems[0]}. See `ascjax {name} --help`.")
    for place in filter(None, (values[x].value for x in ("workdir", "output", "plot", "trace"))):
        local_path(place)
    return Invocation(name, values, operands, overrides)


def help_text(arguments: list[str]) -> str:
    name = next((word for word in arguments if word in COMMANDS), None)
    if name is None:
        lines = [f"  {name:10} {command.summary}" for name, command in COMMANDS.items()]
        return "\n".join(
            [
                "ascjax: acoustic scene classification.\n",
                "  ascjax --config=fusion                     a demo on synthetic scenes",
                "  ascjax --config=compact --data=FOLDER      train on a folder per class",
                "  ascjax predict --model=runs/NAME PATH...   classify recordings\n",
                *lines,
                "\n`ascjax COMMAND --help` lists a command's flags. `--version` gives the version.",
            ]
        )
    command, values = COMMANDS[name], _define()
    required = [f"--{flag}={flag.upper()}" for flag in command.required.split()]
    lines = [
        " ".join(["ascjax", name, *required, command.operand]).strip(),
        "",
        command.summary,
        "",
    ]
    for flag in command.flags:
        default = values[flag].default
        text = values[flag].help
        if default is not None and not isinstance(default, bool | list):
            text += f" The default is {default:g}."
        lines.append(
            textwrap.fill(text, 100, initial_indent=f"  --{flag:18}", subsequent_indent=" " * 22)
        )
    if "config" in command.flags:
        from ascjax import recipes

        shipped = recipes.shipped_names(recipes.SHIPPED / "studies") * (name == "study")
        shipped += recipes.shipped_names()
        lines.append(f"  --{'config.NAME=VALUE':17} Change a setting: --config.train.epochs=5.\n")
        lines.append(textwrap.fill(f"Shipped: {', '.join(shipped)}.", 100))
    return "\n".join([*lines, "", f"Example: ascjax {name} {command.example}"])
