"""`ckpd doctor`, `tune`, `profile` and `bench`."""

import json
import warnings
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ckpd_fast import limits
from ckpd_fast.cli import console, options
from ckpd_fast.report.formats import Table

if TYPE_CHECKING:
    import torch


def doctor(device: options.Device = None) -> None:
    """Show versions and each op's backend, and check every backend against float64. Fails if one is wrong.

    Example:
        ckpd doctor --device cpu
    """
    from ckpd_fast import runtime
    from ckpd_fast.measure.environment import describe
    from ckpd_fast.ops import selfcheck, tuning
    from ckpd_fast.ops.bridges import libraries

    place = runtime.pick_device(device or "auto")
    facts = describe(place)
    rows = [[key, str(value or "none")] for key, value in (facts["versions"] | facts["hardware"]).items()]
    rows.append(["cpu library", str(libraries.locate() or "not built")])
    if library := libraries.locate():
        rows.append(["cpu library's threads", libraries.threading_of(library)])
    rows += [["tuned table", f"{path}: {len(table)} entries"] for path, table in tuning.tables(place).items()]
    rows.append(["float32 matmul error", f"{selfcheck.matmul_error(place):.0e}"])
    console.show(Table("Installation", ["Part", "Found"], rows), figures=False)

    with warnings.catch_warnings(action="ignore"):  # the tables give the same reasons
        checks = [(op, check) for op in selfcheck.OPS for check in selfcheck.check_all(op, place)]
        choices = {op: selfcheck.settle(op, place) for op in selfcheck.OPS}
    rows = [[op, choice.backend, choice.reason] for op, choice in choices.items()]
    console.show(Table(f"Backends on {place}", ["Op", "Backend", "Why"], rows), figures=False)
    rows = [
        [
            op,
            c.backend,
            str(c.dtype).removeprefix("torch."),
            "ok" if c.passed else "FAILED" if c.available else "unavailable",
            c.detail,
        ]
        for op, c in checks
    ]
    console.show(Table("Checks against float64", ["Op", "Backend", "Dtype", "Result", "Detail"], rows), figures=False)
    if any(check.available and not check.passed for _, check in checks):
        raise typer.Exit(1)


def tune(
    op: Annotated[
        list[str] | None, Argument(metavar="[OP]...", help="Tune only these, such as adapter_linear.")
    ] = None,
    shape: Annotated[
        list[str] | None, Option(metavar="AxBx…", help="Your own sizes for one op, as for `bench`. Repeatable.")
    ] = None,
    device: options.Device = None,
    forget: Annotated[bool, Option("--forget", help="Delete this device's table, and time nothing.")] = False,
) -> None:
    """Check and time the tiles and routes on this device, PyTorch's among them, and keep the winners.

    Example:
        ckpd tune accumulate_covariance --shape 512x128
    """
    from ckpd_fast import runtime
    from ckpd_fast.measure import tune as tuner
    from ckpd_fast.measure.environment import describe
    from ckpd_fast.ops import tuning

    place = runtime.pick_device(device or "auto")
    path, rows, versions = tuning.own_table(place), [], describe(place)["versions"]
    if forget:
        path.unlink(missing_ok=True)
        tuning.reread()
        return
    options.check_output("the tuned table", path)
    for result in tuner.tune(op or [], shape or [], place):
        entry = result.entry
        case = f"{result.job} {'x'.join(map(str, result.shape))}, {entry.dtype}"
        tuning.store(place, [entry], versions)
        console.say(f"{case}: {entry.decision} is {entry.winner}")
        for candidate, why in result.failures.items():
            console.say(f"    left out {candidate}: {why}")
        best, usual = entry.seconds[entry.winner], entry.seconds.get(result.default)
        gain = f"{usual / best:.2f}×" if usual else ""
        rows.append([case, entry.decision, entry.winner, f"{best * 1e3:.3g}", result.default, gain])
    header = ["Workload", "Decision", "Winner", "ms", "Untuned", "Gain"]
    console.show(Table(f"Tuned on {place}", header, rows), figures=False)
    console.say(f"wrote {path}" if rows else "there is nothing to decide for that on this device")


def profile(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="hf:REPO (images or text), timm:MODEL, open_clip:MODEL/TAG, or FILE.py:FUNCTION, which returns a "
            "model and its batches.",
        ),
    ] = "hf:facebook/dinov2-small",
    shape: Annotated[
        list[str] | None,
        Option(metavar="OUTxIN", help="Profile linear layers of this shape in place of a model. Repeatable."),
    ] = None,
    repeat: Annotated[int, Option(min=1, metavar="N", help="How many layers of each --shape.")] = 1,
    tokens: Annotated[int, Option(min=1, metavar="N", help="Tokens in each sequence, for text or --shape.")] = 197,
    images: Annotated[
        int | None,
        Option(
            "--images", "--sequences", min=1, metavar="N", help="How many to calibrate on: 60 images, or 8 of text."
        ),
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="Calibrate on this folder of images or this text file, not on noise.")
    ] = None,
    image_size: Annotated[
        int | None, Option(min=1, max=limits.IMAGE_SIZE, metavar="PIXELS", help="The side of the input images.")
    ] = None,
    pretrained: Annotated[bool, Option(help="Load the model's weights, or leave them random.")] = True,
    rank: Annotated[int, Option(min=1, metavar="N", help="The rank of each adapter.")] = 128,
    top_k: Annotated[int, Option(min=1, metavar="N", help="How many layers get an adapter.")] = 6,
    bf16: Annotated[bool, Option("--bf16", help="Run the model under bf16 autocast.")] = False,
    device: options.Device = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write profile.json, trace.json and profile.html there.")
    ] = None,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a Chrome trace, with the layers' names.")] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Plot each layer's singular values and its score.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that no command of ours wrote.")] = False,
) -> None:
    """Time each layer in each stage of the method, and name the bottleneck and the settings that would help.

    Example:
        ckpd profile hf:facebook/dinov2-small --image-size 112 --rank 32
    """
    from ckpd_fast import runtime
    from ckpd_fast.measure import profile_models, profiling
    from ckpd_fast.training.adaptation import layer_name

    options.check_output("--out", out, folder=True)
    options.check_output("--trace", trace)
    options.check_plot("--plot", plot)
    options.check_replaceable("--plot", plot and (plot if plot.suffix else plot.with_suffix(".png")), overwrite)
    options.check_replaceable("--trace", trace, overwrite)
    for name in ("profile.json", "profile.html", "trace.json") if out else ():
        options.check_replaceable("--out", out and out / name, overwrite)
    place = runtime.pick_device(device or "auto")
    if shape:
        work = profile_models.of_shapes(shape, repeat, images, tokens)
    else:
        work = profile_models.of_name(model, image_size, pretrained, images, tokens, data)
    with runtime.autocast("bf16" if bf16 else "fp32", place):
        report = profiling.profile(work.model.to(place), work.batches, rank, top_k, layers=work.layers)
    print(report)
    if plan := report.plan:
        seconds, seen = {stage["name"]: stage["seconds"] for stage in report.stages}, report.record["calibration"]
        amount, unit = (seen["images"] * work.tokens, "tokens") if work.tokens else (seen["images"], "inputs")
        print(f"\nCalibration: {amount / seconds['calibrate']:,.0f} {unit}/s.", end=" ")
        print(f"Decomposition: {len(plan.scores) / seconds['decompose']:,.1f} layers/s.")
        print("Chosen:", ", ".join(f"{layer_name(name)} (ASR {plan.scores[name]:.3g})" for name in plan.selected))
    elif plot:
        raise ValueError("--plot: a model that has adapters already is not decomposed")
    if trace:
        report.save_trace(trace)
    if out:
        report.save(out / "profile.json")
        report.save(out / "profile.html")
        report.save_trace(out / "trace.json")
        console.say(f"wrote {out / 'profile.html'}")
    if plot:
        from ckpd_fast.report import plots

        spectra = {layer_name(name): spectrum for name, spectrum in plan.spectra.items()}
        scores = {layer_name(name): score for name, score in plan.scores.items()}
        plots.save(plots.spectra(spectra, scores, list(map(layer_name, plan.selected))), plot)


def bench(
    op: Annotated[str | None, Argument(metavar="[OP]", help="An op of ckpd_fast.ops, such as selective_scan.")] = None,
    shape: Annotated[
        list[str] | None, Option(metavar="AxBx…", help="The op's sizes, as docs/benchmarks.md lists them. Repeatable.")
    ] = None,
    dtype: Annotated[str, Option(metavar="NAME", help="float32, bfloat16 or float16.")] = "float32",
    backward: Annotated[bool, Option(help="Include the backward pass of an op that has one.")] = True,
    rounds: Annotated[int, Option(min=1, metavar="N", help="How often to time each contender.")] = 7,
    device: options.Device = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the JSON to this new file too.")] = None,
    suite: Annotated[bool, Option("--suite", help="In place of an op, run the checks and every comparison.")] = False,
    stage: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this stage of the suite, such as scan. Repeatable.")
    ] = None,
    minutes: Annotated[float, Option(min=0.1, max=1440, metavar="N", help="The suite ends within this time.")] = 9.5,
    quick: Annotated[bool, Option("--quick", help="A smaller suite on a CPU, and no compiled peers.")] = False,
) -> None:
    """Check an op on your shapes and time it in turns with plain PyTorch, or run the whole suite against the peers.

    Example:
        ckpd bench selective_scan --dtype float32
    """
    from ckpd_fast import files, runtime
    from ckpd_fast.measure import op_bench
    from ckpd_fast.measure.timing import milliseconds

    options.check_output("--out", out)
    if out and out.exists():
        raise FileExistsError(f"--out: {out} exists; name a new file")
    if suite == (op is not None) or (shape and suite) or ((stage or quick) and not suite):
        raise ValueError("name either an OP, which takes --shape, or --suite, which takes --stage and --quick")
    if op is None:
        _suite(stage or [], runtime.pick_device(device or "auto"), quick, minutes, out, as_json)
        return
    results = op_bench.run(op, shape or [], dtype, backward, rounds, runtime.pick_device(device or "auto"))
    if as_json:
        print(json.dumps(results, indent=1))
    for case in () if as_json else results["cases"]:
        ours = case["ours"]
        rows = [
            [name, milliseconds(timed), f"{timed['seconds'] / ours['seconds']:.2f}×"]
            for name, timed in ({f"ours ({case['backend']})": ours} | case["peers"]).items()
        ]
        sizes = ", ".join(f"{name} {size}" for name, size in case["shape"].items())
        print(f"{op}, {results['dtype']}, {case['passes']}: {sizes}. Error against float64 {case['error']:.1e}")
        console.show(Table("", ["Who", "Median ms (least to most)", "Time over ours"], rows))
    if out:
        files.write_json(out, results)


def _suite(
    stages: list[str], device: "torch.device", quick: bool, minutes: float, out: Path | None, as_json: bool
) -> None:
    from ckpd_fast import files
    from ckpd_fast.measure.suite import run as suite
    from ckpd_fast.report import speed

    out = out or Path(f"suite-{datetime.now():%Y%m%d-%H%M%S}.json")
    options.check_output("--out", out)
    passed = True
    for stage in suite.run(stages, device, quick, 60 * minutes, out):
        console.say(f"{stage['suite']}: {stage['outcome']} after {stage['seconds']:.0f} s")
        for line in dict.fromkeys([*stage["skipped"], *(failure.splitlines()[-1] for failure in stage["failures"])]):
            console.say(f"    {line}")
        passed &= stage["outcome"] == suite.PASSED
    if as_json:
        print(out.read_text(encoding="utf-8"), end="")
    else:
        console.show(speed.headlines([speed.timings(out.name, files.read_json(out, ()))]), figures=False)
    console.say(f"wrote {out}; `ckpd report {out}` makes a page of it")
    if not passed:
        raise typer.Exit(1)
