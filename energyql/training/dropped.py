"""Contrastive divergence on the cells that rows have, and scoring by cells that are held out of them."""

import torch
from torch import Tensor

from energyql.energy.state import State, row_sum
from energyql.evaluation.sparse import Sparse, stored
from energyql.io.data import Dataset
from energyql.planning.families import Bipartite
from energyql.training.objective import Objective
from energyql.training.task import Knobs, Task

_HELD_OUT = 0.2
_SURVEYED_ROWS = 256
# A cell that a tape reads costs that share of one that is gathered; and torch's overhead is that of so many cells.
_TAPE_SHARE, _OVERHEAD_CELLS = 0.025, 3500


def cells_a_row(task: Task, parts: Bipartite) -> float:
    some = torch.linspace(0, len(task.whole) - 1, min(len(task.whole), _SURVEYED_ROWS)).long()
    return max(1.0, len(stored(task.whole, parts.visible.name, some, task.like).rows) / len(some))


class SparseObjective(Objective):
    def __init__(self, task: Task, parts: Bipartite) -> None:
        super().__init__(task)
        self.parts, self.filled = parts, cells_a_row(task, parts)

    @property
    def is_well_filled(self) -> bool:
        """Whether a tape, which reads the empty cells too, is the quicker."""
        return self.filled + _OVERHEAD_CELLS / self.task.batch_size > _TAPE_SHARE * self.parts.visible.size

    def cost(self, knobs: Knobs) -> float:
        gathered = self.task.batch_size * self.filled * self.parts.visible.width * self.parts.hidden.feature.size
        return 1500 + (2 + knobs.steps) * gathered / 2000 + self.parts.coupling.weight.size / 250

    def gradient(
        self, knobs: Knobs, rows: Tensor, update: int
    ) -> tuple[dict[str, Tensor], dict[str, Tensor], State | None]:
        task = self.task
        with torch.no_grad():
            data = chain = stored(task.data, self.parts.visible.name, rows, task.like, task.generator)
            model = Sparse(self.parts, task.base())
            unit = model.unit_at(data.units)
            for _ in range(knobs.steps):
                hidden = model.hidden.feature(model.hidden.draw(model.posterior(chain, unit), task.generator))
                chain = chain._replace(
                    values=unit.draw(model.given(hidden, data.rows, data.units, unit), task.generator)
                )
        # One pass for both phases, as each writes a gradient the size of the weights.
        both = data._replace(
            rows=torch.cat([data.rows, data.rows + data.height]),
            units=data.units.repeat(2),
            values=torch.cat([data.values, chain.values]),
            height=2 * data.height,
        )
        seen, dreamt = Sparse(self.parts, task.base()).free_energy(both).view(2, -1)
        return self.ascent(seen - dreamt, task.batch_weights(rows)), {}, None


def held_out_scores(task: Task, parts: Bipartite, data: Dataset) -> Tensor:
    """[rows]: about the log-likelihood of each, from that of a fifth of its cells given the others."""
    model, generator = Sparse(parts, task.base()), torch.Generator(task.like.device).manual_seed(0)
    cells = stored(data, parts.visible.name, torch.arange(len(data)), task.like, generator)
    asked = torch.rand(len(cells.rows), generator=generator, device=task.like.device) < _HELD_OUT
    known, cells = cells.where(~asked), cells.where(asked)
    hidden, unit = model.hidden.mean(model.posterior(known, model.unit_at(known.units))), model.unit_at(cells.units)
    natural = model.given(hidden, cells.rows, cells.units, unit)
    return (
        cells.by_row(row_sum(unit.log_weight(natural, unit.feature(cells.values)) - unit.log_normaliser(natural)))
        / _HELD_OUT
    )
