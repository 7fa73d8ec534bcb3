"""What `fit` returns."""

from typing import Any

_COLUMNS = {
    "stage": "5",
    "update": "8",
    "epoch": "8.1f",
    "seconds": "8.1f",
    "method": ">7",
    "lr": "8.2g",
    "steps": "6",
    "decay": "8.2g",
    "train": "10.3f",
    "valid": "10.3f",
}


class History(list[dict[str, Any]]):
    """One record for each cycle of training, and for each rollback."""

    def __str__(self) -> str:
        widths = {key: len(format("" if key == "method" else 0, spec)) for key, spec in _COLUMNS.items()}
        lines = [" ".join(key.rjust(width) for key, width in widths.items())]
        for record in self:
            cells = [
                " " * widths[key] if record.get(key) is None else format(record[key], spec)
                for key, spec in _COLUMNS.items()
            ]
            note = record.get("event") or ("" if record.get("kept", True) else "not the best")
            lines.append(f"{' '.join(cells)}  {note}".rstrip())
        return "\n".join(lines)
