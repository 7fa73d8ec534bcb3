"""What the compiler decided, and why."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from energyql import html
from energyql.errors import TrainingError
from energyql.language.expr import Expr
from energyql.language.settings import CHAINLESS
from energyql.language.spec import Coupling, Spec
from energyql.planning import families, pretraining
from energyql.planning.depth import is_belief_network, not_multilinear
from energyql.planning.layout import Block, Structure, integrable
from energyql.planning.pretraining import Shallow
from energyql.planning.proper import refuse_improper
from energyql.planning.terms import Bias, products

# A positive phase lists at most 2^this states a row.
LISTED_IN_TRAINING = 7
# Gibbs sweeps that turn a mean-field start into a draw from the posterior.
REFINING = 4

_NEGATIVE = {
    "pcd": "persistent chains",
    "cd": "chains restarted at the data",
    "pt": "parallel tempering",
    "ptt": "chains that swap with frozen copies of the model",
    "exact": "the exact sum over all states",
    "em": "expectation-maximisation, as this is a mixture; cross-validation picks how many categories to use",
}
_FOR_GRADIENTS = {"lr", "steps", "chains", "optimizer", "freeze", "predict", "smoothing"}
_CHAINLESS = {
    "pseudolikelihood": "each unit's likelihood given the others",
    "score_matching": "matching the gradient of the log density",
    "denoising": "pointing the gradient from noisy rows back to the data",
}


@dataclass(frozen=True)
class Stage:
    method: str
    layers: tuple[str, ...]
    reason: str
    # How hidden layers are filled in for the data: exact, mean_field, refined, up_down or sampled.
    positive: str = "exact"
    # Of the time or work that `fit` has.
    share: float = 1.0
    shallow: Shallow | None = None

    def to_dict(self) -> dict[str, Any]:
        scales = {name: float(scale) for name, scale in self.shallow.scales.items()} if self.shallow else {}
        found = {"method": self.method, "layers": list(self.layers), "reason": self.reason}
        return found | {
            "pretraining": bool(self.shallow),
            "posterior": self.positive,
            "scaling": scales,
            "share": self.share,
        }


def default_optimizer(structure: Structure, predicting: bool) -> str:
    """Centred SGD suits dense weights between bounded units. Anything else has scales that Adam evens out."""
    plain = all(
        isinstance(term, Bias)
        or (
            isinstance(term, Coupling)
            and term.kind == "dense"
            and term.plain
            and len(term.layers) == 2
            and pretraining.weight_name(term)
        )
        for term in structure.terms
    )
    return (
        "sgd" if plain and not predicting and all(layer.switch for layer in structure.spec.layers.values()) else "adam"
    )


def positive_phase(structure: Structure, asked: str | None) -> tuple[str, str]:
    hidden = structure.spec.named("hidden")
    layout, names = structure.layout(hidden), ", ".join(hidden)
    elimination = layout.elimination()
    if not hidden:
        return "exact", "there is no hidden layer"
    if elimination and not elimination.enumerated:
        return "exact", f"{names} can be summed out given the data"
    if asked:
        return asked, f"{names} get a {asked.replace('_', '-')} posterior, as asked"
    if pretraining.deep_kind(structure) == "dbm":
        why = "mean field alone would shrink the weights between them"
        return "refined", f"{names} start at mean field's upward pass and get {REFINING} Gibbs sweeps, as {why}"
    if elimination and elimination.log_states <= LISTED_IN_TRAINING:
        return (
            "exact",
            f"{names} can be summed out given the data, by listing the states of {', '.join(elimination.enumerated)}",
        )
    if is_belief_network(layout):
        return (
            "up_down",
            f"{names} reach the data through directed couplings, so up-down training learns an upward pass",
        )
    blocker = not_multilinear(layout)
    why = f"{blocker} is not linear in each unit" if blocker else "they are coupled"
    return "sampled", f"{names} cannot be summed out ({why}), so each row keeps a chain on its posterior"


def _pretraining_stage(shallow: Shallow, kind: str, share: float) -> Stage:
    lower, upper = ", ".join(shallow.lower), ", ".join(shallow.upper)
    reason = f"pretrain {upper} on {lower} as a shallow model"
    scaled = [f"the input to {name} is scaled by {scale}" for name, scale in shallow.scales.items() if scale != 1]
    if scaled:
        reason += (
            f"; {' and '.join(scaled)}, as the deep model has more neighbours there and would count evidence twice"
        )
    elif kind == "dbn":
        reason += "; a better prior for a layer raises the bound on the likelihood"
    method = "cd" if any(len(copies) > 1 for copies in shallow.replicas.values()) else "pcd"
    return Stage(method, shallow.lower + shallow.upper, reason, share=share, shallow=shallow)


def method_of(spec: Spec, settings: Mapping[str, Any]) -> str:
    if "method" in settings:
        return str(settings["method"])
    if families.mixture(spec) and _FOR_GRADIENTS.isdisjoint(settings):
        return "em"
    # Each row's model is its own, and a chain for each would be as large as the data made dense.
    return "cd" if any(layer.presence for layer in spec.layers.values()) else "pcd"


def check_settings(structure: Structure, settings: Mapping[str, Any]) -> None:
    """Refuse a method that would be wrong for the model."""
    spec, method = structure.spec, settings.get("method")
    if method != "denoising" and (key := next((key for key in ("noise", "levels") if key in settings), None)):
        raise TrainingError(f"{key} is a setting of method=denoising")
    if method == "em" and not (families.mixture(spec) and {"predict", "freeze"}.isdisjoint(settings)):
        shape = "one hidden category coupled to each visible layer, of which at most one is gaussian and self-coupled"
        raise TrainingError(f"em needs a plain mixture with nothing frozen: {shape}")
    if method not in ("score_matching", "denoising"):
        return
    if len(settings.get("levels", ())) > 1 and "noise" not in settings:
        raise TrainingError(
            "several levels need an input that tells the net which; write input sigma: real, noise=sigma"
        )
    modelled = [spec.layers[name] for name in spec.named("visible") if name not in settings.get("predict", ())]
    for layer in modelled:
        if layer.kind.discrete:
            fix = f"make it an input, name it in predict={layer.name}, or use method=pcd"
            raise TrainingError(
                f"{method} follows gradients, and the {layer.unit} layer '{layer.name}' has none; {fix}"
            )
    elimination = structure.layout(spec.named("hidden")).elimination()
    if not modelled or not elimination or elimination.log_states > LISTED_IN_TRAINING:
        raise TrainingError(f"{method} needs a continuous visible layer, and hidden ones that can be summed out")


def _negative_phase(structure: Structure, settings: Mapping[str, Any]) -> str:
    spec, method = structure.spec, method_of(structure.spec, settings)
    layout = structure.layout(spec.modelled)
    kind = "Langevin chains with momentum" if layout.neural and not spec.kernels else "chains"
    if method == "pcd" and layout.sliding and ("buffer" in settings or (layout.neural and not layout.narrow)):
        return f"persistent {kind} from a replay buffer, a few of which restart from noise"
    if method == "pcd" and layout.jumps:
        return f"persistent {kind}, which in so few dimensions need no replay buffer and jump between modes"
    return (
        "one persistent chain for each row's inputs" if method == "pcd" and spec.named("input") else _NEGATIVE[method]
    )


def stages(structure: Structure, settings: Mapping[str, Any]) -> list[Stage]:
    """The training stages under those keywords of `fit`."""
    spec, kind = structure.spec, pretraining.deep_kind(structure)
    asked, method = settings.get("pretrain", ()), method_of(spec, settings)
    positive, why = positive_phase(structure, settings.get("posterior"))
    if method in CHAINLESS:
        reason = f"{_CHAINLESS[method]} needs no chains: {why}"
    else:
        reason = f"maximum likelihood with {_negative_phase(structure, settings)}: {why}"
    if predict := settings.get("predict"):
        reason += f"; the loss is mainly -log p({', '.join(predict)} | the rest)"
    # Pretraining would replace weights that the user fixed or chose.
    chosen = {name for name, param in spec.params.items() if not param.learn or isinstance(param.init, Expr)}
    frozen = chosen.union(settings.get("freeze", ()))
    shallows = []
    if kind and "none" not in asked and (asked or method not in ("exact", *CHAINLESS)):
        corrected = "dbm" in asked or (kind == "dbm" and "greedy" not in asked)
        shallows = pretraining.shallow_models(structure, corrected, settings.get("predict", ()))
        if not asked and any(frozen.intersection(shallow.weights) for shallow in shallows):
            shallows = []
    before = 0.0 if not shallows else 1.0 if "only" in asked else 0.85 if kind == "dbn" else 0.1
    sizes = [sum(map(products, shallow.spec.terms)) ** 0.5 for shallow in shallows]
    found = [
        _pretraining_stage(s, kind or "", before * size / sum(sizes)) for s, size in zip(shallows, sizes, strict=True)
    ]
    return found if "only" in asked and found else [*found, Stage(method, spec.modelled, reason, positive, 1 - before)]


class Plan:
    def __init__(self, structure: Structure) -> None:
        refuse_improper(structure)
        spec = structure.spec
        layout = structure.layout(spec.modelled)
        self.blocks = layout.blocks + [
            Block(
                (name,),
                "ancestral",
                f"{name} is drawn exactly from its parents, {', '.join(sorted(structure.parents[name]))}",
            )
            for name in layout.barren
        ]
        # Overrides must also hold when everything is tempered, or a directed child is observed.
        _ = structure.layout(spec.modelled, ()).blocks if spec.kernels else None
        given_data = structure.layout(spec.named("hidden"))
        self.posterior = given_data.blocks
        try:
            check_settings(structure, spec.train)
        except TrainingError as error:
            raise spec.error((spec.train_place, str(error))) from None
        self.stages = stages(structure, spec.train)
        self.summed_out = layout.summed
        elimination = layout.elimination()
        if elimination and not elimination.enumerated:
            self.partition = "exact, in closed form"
        elif elimination and elimination.log_states <= 20:
            listed = ", ".join(elimination.enumerated)
            self.partition = f"exact where affordable, over {round(2**elimination.log_states):,} states of {listed}"
        elif integrable(layout):
            self.partition = f"by quadrature over {', '.join(layout.sliding)}"
        else:
            self.partition = "estimated by forward and reverse annealing, as no small set of layers can be listed"

    def to_dict(self) -> dict[str, Any]:
        def listed(blocks: list[Block]) -> list[dict[str, Any]]:
            return [{"layers": list(block.layers), "kernel": block.kernel, "reason": block.reason} for block in blocks]

        return {
            "blocks": listed(self.blocks),
            "posterior_blocks": listed(self.posterior),
            "summed_out": list(self.summed_out),
            "stages": [stage.to_dict() for stage in self.stages],
            "log_partition": self.partition,
        }

    def __str__(self) -> str:
        def section(title: str, items: list[tuple[tuple[str, ...], str, str]]) -> list[str]:
            lines = [title] if items else []
            for number, (layers, what, reason) in enumerate(items, start=1):
                lines += [
                    f"  {number}. {', '.join(layers)}: {what}",
                    textwrap.indent(textwrap.fill(reason, 95), " " * 5),
                ]
            return lines

        changed = [block for block in self.posterior if all(block.reason != other.reason for other in self.blocks)]
        return "\n".join(
            section("Sampling", [(block.layers, block.kernel, block.reason) for block in self.blocks])
            + section("Sampling, given the data", [(block.layers, block.kernel, block.reason) for block in changed])
            + section("Training", [(stage.layers, stage.method, stage.reason) for stage in self.stages])
            + ["log Z", f"  {self.partition}"]
        )

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html.plan_tables(self.to_dict())
