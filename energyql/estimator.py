"""Models as scikit-learn estimators, and weights to and from its BernoulliRBM."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from energyql.compiler import compile_string
from energyql.errors import DataError, EnergyQLError, suggest
from energyql.evaluation.exact import in_double
from energyql.extras import require
from energyql.io.arrays import holds_booleans, unmasked
from energyql.io.binding import by_layer
from energyql.io.scales import Declared, as_states, is_result
from energyql.io.spelling import label_codes
from energyql.io.table import is_frame
from energyql.language.sources import read_model
from energyql.language.spec import Coupling, Layer
from energyql.language.syntax import statements
from energyql.model import Model
from energyql.torch_modes import in_plain_mode

require("sklearn", "eq.Estimator")

from sklearn import base, neural_network, utils  # noqa: E402
from sklearn.utils import metaestimators, multiclass, validation  # noqa: E402

_NESTED = ("consts", "fit_args")
_classifier_only = metaestimators.available_if(lambda self: self.target is not None)


def _states_of(classes: np.ndarray, layer: Layer) -> np.ndarray:
    """The state of the target that stands for each class: the declared label that it spells, or its own number.

    Classes that have nothing to do with the declaration take the states in their sorted order.
    """
    spelled = label_codes([str(name) for name in classes], layer.labels)
    if not np.isnan(spelled).all():
        for name in classes[np.isnan(spelled)][:1]:
            raise DataError(f"the class '{name}' is no label of '{layer.name}'{suggest(name, layer.labels)}")
        if len(set(spelled)) < len(classes):
            raise DataError(f"two classes of y spell the same label of '{layer.name}'; spell each one way")
        return spelled.astype(int)
    numbered = classes.dtype.kind in "biuf" and np.isin(classes, range(layer.states or 0)).all()
    return classes.astype(int) if numbered else np.arange(len(classes))


class Estimator(base.ClassNamePrefixFeaturesOutMixin, base.TransformerMixin, base.BaseEstimator):  # type: ignore[misc]
    """A transformer, or with `target` a classifier.

    `source` is a path, a bundled model's name or a model's text. `output` names what `transform` gives: by default the
    last hidden layer. Consts named `n_features` and `n_classes` are filled from the data.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        consts: Mapping[str, Any] | None = None,
        output: str | None = None,
        target: str | None = None,
        fit_args: Mapping[str, Any] | None = None,
        random_state: Any = None,
    ) -> None:
        self.source, self.consts, self.output, self.target = source, consts, output, target
        self.fit_args, self.random_state = fit_args, random_state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        found: dict[str, Any] = super().get_params(deep)
        groups = [group for group in _NESTED if deep and isinstance(found[group], Mapping)]
        return found | {f"{group}__{key}": value for group in groups for key, value in found[group].items()}

    def set_params(self, **params: Any) -> Self:
        nested = {key: params.pop(key) for key in list(params) if key.partition("__")[0] in _NESTED and "__" in key}
        super().set_params(**params)
        for key, value in nested.items():
            group, _, name = key.partition("__")
            known = getattr(self, group) or {}
            # A copy, as clones in a search may share the dict.
            setattr(self, group, known if name in known and known[name] is value else {**known, name: value})
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        if self.target is not None:
            tags.estimator_type, tags.classifier_tags, tags.target_tags.required = (
                "classifier",
                utils.ClassifierTags(),
                True,
            )
        return tags

    def _checked(self, X: Any, **options: Any) -> Any:
        accepted = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan", "dtype": (np.float64, np.float32)}
        return validation.validate_data(self, unmasked(X), **accepted, **options)

    def _by_layer(self, X: Any, reset: bool = False) -> dict[str, Any]:
        """scikit-learn's checks make floats of everything, so what said that X holds states is said again."""
        stated = X if isinstance(X, Declared) else as_states(X) if holds_booleans(X) or is_result(X) else None
        parts = self._split(stated.values if stated else X, reset)
        return {name: replace(stated, values=cells) for name, cells in parts.items()} if stated else parts

    def _split(self, X: Any, reset: bool) -> dict[str, Any]:
        spec = self.model_.spec
        names = [name for name in spec.observed if name != self.target]
        if is_frame(X) and (len(names) > 1 or spec.layers[names[0]].columns):
            validation.validate_data(self, X, reset=reset, skip_check_array=True)
            return {name: cells for name, cells in by_layer(X, spec).items() if name != self.target}
        X, sizes = self._checked(X, reset=reset), np.cumsum([0, *(spec.layers[name].size for name in names)])
        if X.shape[1] != sizes[-1]:
            raise DataError(f"the model's layers {', '.join(names)} take {sizes[-1]} features, and X has {X.shape[1]}")
        return (
            {names[0]: X}
            if len(names) == 1
            else {n: X[:, a:b] for n, a, b in zip(names, sizes, sizes[1:], strict=False)}
        )

    def fit(self, X: Any, y: Any = None) -> Self:
        text = self.source if isinstance(self.source, str) and ":" in self.source and " " in self.source else None
        text, filename = (text, "<string>") if text and not os.path.exists(text) else read_model(self.source)
        values = X.values if isinstance(X, Declared) else X
        sizes = {"n_features": (values if is_frame(values) else self._checked(values)).shape[1]}
        if self.target is not None:
            if y is None:
                raise DataError("a classifier requires y to be passed, but the target y is None")
            y = utils.check_array(utils.column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
            multiclass.check_classification_targets(y)
            self.classes_, class_of_row = np.unique(y, return_inverse=True)
            if len(self.classes_) < 2:
                raise DataError("a classifier needs two or more classes, and y has 1 class")
            sizes["n_classes"] = len(self.classes_)
        declared = {
            statement.declared
            for statement in statements(text)
            if statement.text.startswith("const") and "=" not in statement.text
        }
        consts = {name: size for name, size in sizes.items() if name in declared} | dict(self.consts or {})
        seed = None if self.random_state is None else int(utils.check_random_state(self.random_state).randint(2**31))
        self.model_ = model = compile_string(text, consts=consts, seed=seed, filename=filename)
        self._check_names(model)
        options: dict[str, Any] = (
            {"progress": False} | ({} if self.target is None else {"predict": self.target}) | dict(self.fit_args or {})
        )
        data = self._by_layer(X, reset=True)
        if self.target is not None:
            layer = model.spec.layers[self.target]
            self.states_ = _states_of(self.classes_, layer)
            states = self.states_[class_of_row]
            data[self.target] = states if layer.categorical else states == 1
        self.history_ = model.fit(data, **options)
        return self

    def _check_names(self, model: Model) -> None:
        spec, visible = model.spec, model.spec.named("visible")
        if self.target is not None:
            if self.target not in visible:
                raise EnergyQLError(f"the target '{self.target}' is no visible layer{suggest(self.target, visible)}")
            layer = spec.layers[self.target]
            if (
                layer.size > 1
                or layer.unit not in ("categorical", "binary")
                or (layer.states or 0) < len(self.classes_)
            ):
                raise EnergyQLError(
                    f"the target must be one unit for {len(self.classes_)} classes: categorical(n_classes)"
                )
        self.output_ = self.output or (spec.named("hidden") or [self.target or visible[-1]])[-1]
        known = {name: spec.layers[name].feature for name in spec.modelled} | spec.readouts
        if self.output_ not in known:
            raise EnergyQLError(f"the model has nothing named '{self.output_}' to output{suggest(self.output_, known)}")
        self._n_features_out = known[self.output_].size

    @in_plain_mode
    @torch.no_grad()
    def _means(self, X: Any, name: str | None = None) -> np.ndarray:
        """A forward pass, which unlike sampling gives a row the same answer in every call."""
        validation.check_is_fitted(self)
        data, state, name = self._by_layer(X), self.model_._base(False), name or self.output_
        state = state if all(cells.dtype == np.float32 for cells in data.values()) else in_double(state)
        return self.model_._posterior(state, data, name, None, False)[name].flatten(1).cpu().numpy()

    def transform(self, X: Any) -> np.ndarray:
        return self._means(X)

    @_classifier_only  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> np.ndarray:
        found = self._means(X, self.target)
        found = np.hstack([1 - found, found]) if found.shape[1] == 1 else found
        found = found[:, self.states_]
        return found / found.sum(1, keepdims=True)  # type: ignore[no-any-return]

    @_classifier_only  # type: ignore[untyped-decorator]
    def predict(self, X: Any) -> Any:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def score(self, X: Any, y: Any = None) -> float:
        """A classifier's accuracy, or else the mean log-likelihood, which compares across models."""
        if self.target is not None:
            return float(base.ClassifierMixin.score(self, X, y))
        validation.check_is_fitted(self)
        self.model_.seed(0)
        return self.model_.log_likelihood(self._by_layer(X), effort=3).value


def from_sklearn(rbm: Any, **options: Any) -> Model:
    """A fitted BernoulliRBM as a model. The options are those of `compile`."""
    validation.check_is_fitted(rbm)
    hidden, visible = rbm.components_.shape
    model = compile_string(f"visible v: binary[{visible}]\nhidden h: binary[{hidden}]\ncouple v -- h\n", **options)
    model.set_params({"v_h": rbm.components_.T, "v.bias": rbm.intercept_visible_, "h.bias": rbm.intercept_hidden_})
    return model


@torch.no_grad()
def to_sklearn(model: Model) -> Any:
    """A binary RBM as a fitted BernoulliRBM, which takes rows scaled to lie from 0 to 1."""
    spec, terms = model.spec, model._energy.structure.terms
    term, others = next(iter(terms), None), terms[1:]
    names = [*spec.named("visible"), *spec.named("hidden")]
    plain = isinstance(term, Coupling) and term.kind == "dense" and term.plain and not others and len(term.layers) == 2
    if not (
        plain and len(spec.named("hidden")) == 1 and [layer.unit for layer in spec.layers.values()] == ["binary"] * 2
    ):
        raise EnergyQLError("BernoulliRBM holds one visible and one hidden binary layer, joined by one dense coupling")
    assert isinstance(term, Coupling)
    state, weight = model._base(), model.coupling(term.name).double().cpu().numpy()
    rbm = neural_network.BernoulliRBM(spec.layers[names[1]].size)
    rbm.components_ = np.ascontiguousarray(weight.T if term.ends[0] == names[0] else weight)
    rbm.intercept_visible_, rbm.intercept_hidden_ = (
        state.unit(n).natural()[0].flatten().double().cpu().numpy().copy() for n in names
    )
    rbm._n_features_out, rbm.n_features_in_ = rbm.components_.shape
    return rbm
