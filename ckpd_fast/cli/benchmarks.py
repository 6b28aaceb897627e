"""`ckpd run`, `sweep` and `report`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ckpd_fast.cli import console, options
from ckpd_fast.config.names import preset_names

if TYPE_CHECKING:
    from ckpd_fast.config.schema import Config
    from ckpd_fast.report.groups import Group


class Part(StrEnum):
    val = "val"
    test = "test"


Preset = Annotated[str, Argument(metavar="PRESET", help=f"A TOML file, or one of: {', '.join(preset_names())}.")]
Data = Annotated[str | None, Option(metavar="DIR", help="The data set, in any of its usual layouts.")]
Splits = Annotated[
    str | None, Option(metavar="DIR", help="The folder of session_N.txt lists. Without it, images are drawn at random.")
]
Then = Annotated[
    list[str] | None,
    Option(
        metavar="DIR",
        help="Learn this after the base session: a folder with train/ and test/, or a folder of those. Repeatable.",
    ),
]
Eval = Annotated[Part | None, Option(help="The images that score each session: val or test (the default).")]
Out = Annotated[Path | None, Option(metavar="DIR", help="Where to write. The default is a folder under runs/.")]


def run(
    preset: Preset = "demo",
    data: Data = None,
    splits: Splits = None,
    then: Then = None,
    eval: Eval = None,
    out: Out = None,
    seed: options.Seed = None,
    set: options.Set = None,
    device: options.Device = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    tensorboard: options.TensorBoard = None,
) -> None:
    """Run all sessions of a benchmark, and write results.json, report.html and the model.

    Example:
        ckpd run small --data cifar100 --splits cifar100/sessions
    """
    from ckpd_fast import runtime
    from ckpd_fast.experiments import run as runs
    from ckpd_fast.report.groups import group_runs

    config = _config(preset, data, splits, then, eval, seed, set, device)
    out = out or Path("runs") / config.name
    options.check_output("--out", out, folder=True)
    options.check_replaceable("--out", out / "report.html", overwrite)
    options.check_output("--tensorboard", tensorboard, folder=True)
    with runtime.process_group(config.runtime.device):
        with console.watching(tensorboard, sessions=True) as callback:
            results = runs.run(config, out, resume=resume, overwrite=overwrite, callback=callback)
        if runtime.rank() == 0:
            _publish(group_runs({str(out): results}), out, with_tables=False)


def sweep(
    preset: Preset,
    vary: Annotated[list[str], Option(metavar="KEY=A,B,...", help="A setting and its values. Repeatable.")],
    data: Data = None,
    splits: Splits = None,
    then: Then = None,
    eval: Eval = None,
    out: Out = None,
    seed: options.Seed = None,
    set: options.Set = None,
    device: options.Device = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Run every combination of some settings from one base session, and compare the runs.

    Example:
        ckpd sweep demo --vary adapt.method=contrast,lora,freeze --vary seed=0,1,2
    """
    from ckpd_fast import runtime
    from ckpd_fast.config.loading import parse_value
    from ckpd_fast.experiments import sweep as sweeps

    config = _config(preset, data, splits, then, eval, seed, set, device)
    grid = {key: parse_value(f"[{values}]") for key, values in (options.split_pair("--vary", pair) for pair in vary)}
    out = out or Path("runs") / f"{config.name}-sweep"
    _check_report_folder(out, overwrite)
    with runtime.process_group(config.runtime.device):
        folders = []
        with console.watching(sessions=True) as callback:
            for folder in sweeps.sweep(config, grid, out, resume=resume, overwrite=overwrite, callback=callback):
                console.say(f"finished {folder}")
                folders.append(folder)
        if runtime.rank() == 0:
            report(folders, out, overwrite)


def report(
    run: Annotated[
        list[Path],
        Argument(metavar="RUN...", help="Folders of runs or their results.json, or files from `bench` and `profile`."),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Where to write.")] = Path("report"),
    overwrite: options.Overwrite = False,
) -> None:
    """Compare runs, or timings, in one page, in Markdown, CSV and LaTeX tables, and in PDF plots.

    Runs that differ only in their seed are averaged.
    The plots go to OUT/plots; N in a file's name is the run's row in the summary table.

    Example:
        ckpd report runs/small runs/baseline --out comparison
    """
    from ckpd_fast.experiments import run as runs
    from ckpd_fast.report import speed
    from ckpd_fast.report.groups import group_runs

    _check_report_folder(out, overwrite)
    found = {path: speed.load(path / "profile.json" if path.is_dir() else path) for path in run}
    if timed := {path: content for path, content in found.items() if content}:
        if others := [path for path in found if path not in timed]:
            runs.read_results(others[0])
            raise ValueError(f"{others[0]} is a run and {next(iter(timed))} holds timings; report each kind apart")
        _publish_timings(timed, out)
        return
    _publish(group_runs({str(path): runs.read_results(path) for path in run}), out, with_tables=True)


def _check_report_folder(out: Path, overwrite: bool) -> None:
    """Beside a page of ours and its tables, files with a report's names are that report's."""
    from ckpd_fast.files import is_ours
    from ckpd_fast.report.page import FILES

    options.check_output("--out", out, folder=True)
    if not all((out / name).is_file() for name in FILES[:2]) or not is_ours(out / FILES[0]):
        for path in (path for pattern in FILES for path in out.glob(pattern)):
            options.check_replaceable("--out", path, overwrite)


def _config(
    preset: str,
    data: str | None,
    splits: str | None,
    then: list[str] | None,
    part: Part | None,
    seed: int | None,
    pairs: list[str] | None,
    device: str | None,
) -> "Config":
    from ckpd_fast.config.loading import load_config

    flags = {
        "data.root": data,
        "data.splits": splits,
        "data.eval": part and part.value,
        "seed": seed,
        "data.then": then or None,
    }
    return load_config(preset, options.settings(pairs, device, flags))


def _publish(groups: list["Group"], out: Path, with_tables: bool) -> None:
    from ckpd_fast.report import page, tables

    page.write_page(groups, out / "report.html")
    if with_tables:
        page.write_tables(tables.all_tables(groups), out)
        page.write_plots(groups, out)
    console.show(tables.accuracy(groups))
    console.show(tables.summary(groups))
    console.show(tables.over_time(groups[0]) if len(groups) == 1 else tables.retained(groups))
    console.say(f"wrote {out / 'report.html'}")


def _publish_timings(contents: dict[Path, Any], out: Path) -> None:
    from ckpd_fast.report import page, plots, speed, speed_page, speed_plots

    short = len({path.name for path in contents}) == len(contents)
    every, profiles = [], {}
    for path, content in contents.items():
        label = path.name if short and path.name else str(path)
        with speed.damage_named(path):
            if content.get("kind") == "profile":
                profiles[label] = speed.checked_profile(content)
            else:
                every.append(speed.timings(label, content))
    tables = speed_page.tables(every, profiles)
    speed_page.write(every, profiles, out / "report.html")
    page.write_tables(tables, out)
    if figure := speed_plots.over_shapes(every):
        plots.save(figure, out / "plots/shapes.pdf")
    for name in ("speed", "profiles"):
        if name in tables:
            console.show(tables[name], figures=False)
    console.say(f"wrote {out / 'report.html'}")
