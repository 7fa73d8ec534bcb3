"""Draws from several long chains, with their diagnostics."""

from typing import Any

import numpy as np
from torch import Tensor

from energyql.extras import require


class Summary(dict[str, dict[str, np.ndarray]]):
    """Layer name to `mean`, `sd`, `r_hat` and `ess`, each with the layer's shape. Printed, it shows the worst units."""

    def __str__(self) -> str:
        lines = [f"{'layer':<12}{'units':>8}{'worst R-hat':>14}{'least ESS':>12}{'never moved':>14}"]
        for name, found in self.items():
            stuck = np.isnan(found["r_hat"])
            worst, least = found["r_hat"][~stuck].max(initial=1), found["ess"][~stuck].min(initial=np.inf)
            figures = f"{'-':>14}{'-':>12}" if stuck.all() else f"{worst:>14.3f}{least:>12.0f}"
            lines.append(f"{name:<12}{stuck.size:>8}{figures}{stuck.sum():>14}")
        return "\n".join(lines)


class Trace(dict[str, Tensor]):
    """Layer name to [chains, draws, shape]."""

    def summary(self) -> Summary:
        """Rank-normalised split R-hat and bulk ESS. A unit that never moved in any chain has an ESS of 0."""
        from arviz_stats.base import array_stats

        summary = Summary()
        for name, draws in self.items():
            values = draws.double().cpu().numpy()
            series = values.reshape(*values.shape[:2], -1)
            moved = (series != series[:, :1]).any((0, 1))
            r_hat = np.where((series != series[:1, :1]).any((0, 1)), np.inf, np.nan)
            ess = np.zeros(len(moved))
            if moved.any():
                # One chain is judged by its halves.
                live = (
                    series[..., moved]
                    if len(series) > 1
                    else np.stack(np.split(series[0, : series.shape[1] // 2 * 2][:, moved], 2))
                )
                with np.errstate(all="ignore"):
                    # Folding about the median makes a two-valued series constant, so the larger of the two counts.
                    both = [array_stats.rhat(live, chain_axis=0, draw_axis=1, method=m) for m in ("rank", "z_scale")]
                    r_hat[moved], ess[moved] = np.fmax(*both), array_stats.ess(live, chain_axis=0, draw_axis=1)
            found = {"mean": series.mean((0, 1)), "sd": series.std((0, 1)), "r_hat": r_hat, "ess": ess}
            summary[name] = {key: value.reshape(values.shape[2:]) for key, value in found.items()}
        return summary

    def to_arviz(self) -> Any:
        arviz = require("arviz", "to_arviz")
        posterior = {name: draws.cpu().numpy() for name, draws in self.items()}
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(posterior=posterior)
        return arviz.from_dict({"posterior": posterior})
