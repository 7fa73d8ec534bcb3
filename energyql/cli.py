"""The command line. Results go to standard output, progress to standard error."""

import atexit
import gc
import json
import operator
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import click

import energyql
from energyql.errors import CheckpointError, CompileError, Diagnostic, EnergyQLError
from energyql.io.files import check_writable, protect_inputs, write_atomically
from energyql.language.check import check as check_text
from energyql.language.formatter import formatted
from energyql.language.sources import read_model
from energyql.planning.layout import Structure
from energyql.planning.plan import Plan


def _assignments(context: click.Context, option: click.Parameter, items: tuple[str, ...]) -> dict[str, Any]:
    """NAME=VALUE pairs. A value is JSON, a data file, or else a label."""
    found = {}
    for item in items:
        name, equals, text = (part.strip() for part in item.partition("="))
        if not equals or not name:
            raise click.BadParameter(f"'{item}' is not NAME=VALUE", param=option)
        try:
            found[name] = json.loads(text)
        except ValueError:
            from energyql.io.readers import read_data

            found[name] = read_data(text) if ".np" in text.lower() else text
            context.meta.setdefault("inputs", []).append(text)
    return found


_SET = click.option("--set", "consts", multiple=True, metavar="NAME=VALUE", callback=_assignments, help="Set a const.")
_DATA = click.option("--data", required=True, help="A data file, a folder of images, sklearn:NAME or openml:NAME.")
_DEVICE = click.option("--device", default="auto", show_default=True, help="cpu, cuda, ...")
_SEED = click.option("--seed", type=click.IntRange(0, 2**63), help="Make the run repeatable.")
_JSON = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _plan(model: str, consts: dict[str, Any]) -> Plan:
    return Plan(Structure(check_text(*read_model(model), consts)))


def _loaded(path: str, device: str, seed: int | None) -> "energyql.Model":
    model = energyql.load(path, device=device)
    model.seed(seed)
    return model


def _keep(out: str, *inputs: str | None) -> None:
    """Refuse an output that is one of those inputs, or a file that `--set` or `--given` named."""
    protect_inputs(out, [*inputs, *click.get_current_context().meta.get("inputs", ())])


@click.group()
@click.version_option(energyql.__version__, prog_name="energyql")
def commands() -> None:
    """Boltzmann machines and energy-based models from .eqm files."""


@commands.command()
@click.argument("models", nargs=-1, required=True)
@_SET
def check(models: tuple[str, ...], consts: dict[str, Any]) -> None:
    """Report every mistake in the model files."""
    failed = False
    for model in models:
        try:
            _plan(model, consts)
            click.echo(f"{model}: ok")
        except CompileError as error:
            click.echo(str(error), err=True)
            failed = True
    sys.exit(int(failed))


@commands.command()
@click.argument("model")
@_SET
@_JSON
def explain(model: str, consts: dict[str, Any], as_json: bool) -> None:
    """Print the samplers and the training stages, and why they were chosen."""
    plan = _plan(model, consts)
    click.echo(json.dumps(plan.to_dict(), indent=2) if as_json else str(plan))


@commands.command()
@click.argument("models", nargs=-1, required=True)
@click.option("--check", "only_check", is_flag=True, help="Change nothing, and fail if a file would change.")
def fmt(models: tuple[str, ...], only_check: bool) -> None:
    """Rewrite model files in one layout, keeping their comments."""
    failed = False
    for model in models:
        try:
            if not os.path.isfile(model):
                raise CompileError([Diagnostic(1, 1, "no such file")], filename=model)
            tidy = formatted(*read_model(model)).encode()
        except CompileError as error:
            click.echo(str(error), err=True)
            failed = True
            continue
        if tidy != Path(model).read_bytes():
            if not only_check:
                write_atomically(model, operator.methodcaller("write", tidy))
            click.echo(f"{model}: {'would be reformatted' if only_check else 'reformatted'}")
            failed |= only_check
    sys.exit(int(failed))


@commands.command()
@click.option("--stdio", is_flag=True, expose_value=False, help="Editors pass this; it changes nothing.")
def lsp() -> None:
    """Run the language server on standard input and output."""
    from energyql.lsp import serve

    serve()


@commands.command()
@click.argument("data")
def init(data: str) -> None:
    """Print a starter model for a data file."""
    text = energyql.starter_model(data)
    click.echo(text.encode(), nl=False)
    if not sys.stdout.isatty():
        # The comment at the top says what was left out or read as missing, which the user would not see.
        notes = text.partition("\n\n")[0].replace("\n# ", " ")
        for note in re.split(r" (?=Left out: |Read as )", notes)[1:]:
            click.echo(note, err=True)


@commands.command()
@click.argument("model")
@_DATA
@click.option("--out", required=True, help="The checkpoint, written every 10 seconds and at the end.")
@click.option("--valid", help="Held-out data. By default some rows are set aside.")
@click.option("--epochs", type=int, help="Passes over the data.")
@click.option("--seconds", type=float, help="A time budget that the schedule fits itself to.")
@click.option("--resume", is_flag=True, help="Go on from the checkpoint, if it is there.")
@_SET
@_DEVICE
@_SEED
def train(
    model: str,
    data: str,
    out: str,
    resume: bool,
    consts: dict[str, Any],
    device: str,
    seed: int | None,
    **settings: Any,
) -> None:
    """Train a model file, or a bundled model, and save it."""
    _keep(out, model, data, settings["valid"])
    trained = energyql.compile(model, consts=consts, device=device, seed=seed)
    if resume and os.path.exists(out):
        asked, trained = trained.spec, energyql.load(out, device=device)
        if not asked.same_model(trained.spec):
            raise CheckpointError(
                f"'{out}' holds another model than '{model}' with these consts; leave out --resume to start again"
            )
    # A seeded job has one result, however often it is started again.
    trained._training.only_resume = resume and seed is not None and settings["seconds"] is None
    try:
        history = trained.fit(data, checkpoint=out, progress=True, **settings)
    except KeyboardInterrupt:
        click.echo(f"stopped; go on from {out} with --resume" if os.path.exists(out) else "stopped", err=True)
        sys.exit(130)
    if os.environ.get("RANK", "0") == "0":
        click.echo(f"{history}\nsaved {out}")


@commands.command(name="eval")
@click.argument("checkpoint")
@_DATA
@click.option("--effort", type=float, help="About how many seconds an estimate may take.")
@_JSON
@_DEVICE
@_SEED
def evaluate(checkpoint: str, data: str, effort: float | None, as_json: bool, device: str, seed: int | None) -> None:
    """Print the mean log-likelihood of the data, in nats per row."""
    estimate = _loaded(checkpoint, device, seed).log_likelihood(data, effort=effort)
    click.echo(json.dumps(estimate.to_dict()) if as_json else f"log-likelihood: {estimate}")


@commands.command()
@click.argument("checkpoint")
@click.option("-n", "count", type=int, default=64, show_default=True, help="How many samples.")
@click.option("--out", required=True, help="A .png, .csv, .parquet, .fasta or .npz file.")
@click.option("--given", multiple=True, metavar="NAME=VALUE", callback=_assignments, help="Hold a layer or a column.")
@click.option("--steps", type=int, help="Sweeps. By default, until the chains have mixed.")
@click.option("--temperature", type=float, default=1.0)
@_SET
@_DEVICE
@_SEED
def sample(
    checkpoint: str, count: int, out: str, consts: dict[str, Any], device: str, seed: int | None, **settings: Any
) -> None:
    """Draw samples from a checkpoint, or from a .eqm file whose weights are fixed."""
    from energyql.io.writers import check_output

    if checkpoint.lower().endswith(".eqm"):
        model = energyql.compile(checkpoint, consts=consts, device=device, seed=seed)
    elif consts:
        raise EnergyQLError("--set applies to a .eqm file; a checkpoint keeps the consts that it was trained with")
    else:
        model = _loaded(checkpoint, device, seed)
    check_output(out, model.spec)
    _keep(out, checkpoint)
    # On the command line a label that looks like a number is still the label.
    labels = {n: layer.labels for layer in model.spec.layers.values() for n in (layer.name, *layer.columns)}
    settings["given"] = {n: str(v) if str(v) in labels.get(n, ()) else v for n, v in settings["given"].items()}
    model.write_samples(out, model.sample(count, **settings))
    click.echo(f"saved {out}")


@commands.command()
@click.argument("checkpoint")
@_DATA
@click.option("--out", required=True, help="A .csv or .parquet table, or a .npz, .png or .fasta file.")
@click.option("--layers", multiple=True, metavar="NAME", help="A layer or a let to compute. By default, all left out.")
@click.option("--method", help="exact, sampled or mean_field.")
@_DEVICE
@_SEED
def infer(
    checkpoint: str, data: str, out: str, layers: tuple[str, ...], method: str | None, device: str, seed: int | None
) -> None:
    """Fill in missing cells and columns, or compute features."""
    from energyql.io.writers import check_output

    model = _loaded(checkpoint, device, seed)
    check_output(out, model.spec)
    _keep(out, checkpoint, data)
    names = [name for item in layers for name in item.split(",")]
    model.write_samples(out, model.infer(data, layers=names or None, method=method))
    click.echo(f"saved {out}")


@commands.command()
@click.argument("checkpoint")
@_DATA
@click.option("--out", required=True, help="The HTML file.")
@_DEVICE
@_SEED
def report(checkpoint: str, data: str, out: str, device: str, seed: int | None) -> None:
    """Write one self-contained page: the plan, the likelihood, samples and diagnostics."""
    from energyql.report import report as page

    _keep(out, checkpoint, data)
    check_writable(out, 1)
    model, title = _loaded(checkpoint, device, seed), f"{os.path.basename(checkpoint)} on {os.path.basename(data)}"
    write_atomically(out, lambda stream: stream.write(page(model, data, title).encode()))
    click.echo(f"saved {out}")


def main() -> None:
    # Imports make many objects that last, and full collections would walk them again and again, and at exit.
    gc.set_threshold(*gc.get_threshold()[:2], 300)
    atexit.register(gc.freeze)
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"
    try:
        commands()
    except EnergyQLError as error:
        click.echo(str(error) if isinstance(error, CompileError) else f"error: {error}", err=True)
        sys.exit(1)
