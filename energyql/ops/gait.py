"""How Hamiltonian trajectories are taken, in torch and on a tape alike."""

from typing import NamedTuple


class Gait(NamedTuple):
    """How to take `turns` trajectories of `leaps` steps each."""

    turns: int
    leaps: int
    log_step: float
    # Each trajectory's log step falls by up to `jitter`, and `rarely` by up to `shrink` more, which frees a chain from
    # a narrow place.
    jitter: float = 0.0
    rarely: float = 0.1
    shrink: float = 0.0
    # How far the energy may rise unpunished. At 0 the draws are exact.
    slack: float = 0.0
    # Each chain's own log step moves by `gain` times its chance of acceptance less `wanted`.
    gain: float = 0.0
    wanted: float = 0.0


# Only the potential and its gradient.
AT_REST = Gait(turns=0, leaps=1, log_step=0.0)
