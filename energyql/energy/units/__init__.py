"""Units: exponential families, each able to draw, average and normalise itself under a field."""

from energyql.energy.units.base import Moments, Natural, Unit
from energyql.energy.units.continuous import DoubleRelu, Gaussian, Real, Rectified
from energyql.energy.units.discrete import Binary, Binomial, Categorical, Multinomial, Poisson, Spin

__all__ = ["UNITS", "Moments", "Natural", "Unit"]

UNITS: dict[str, type[Unit]] = {
    "binary": Binary,
    "spin": Spin,
    "categorical": Categorical,
    "binomial": Binomial,
    "poisson": Poisson,
    "multinomial": Multinomial,
    "gaussian": Gaussian,
    "rectified": Rectified,
    "drelu": DoubleRelu,
    "real": Real,
}
