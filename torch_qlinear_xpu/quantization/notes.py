"""What `report` says about a layer's origin, beyond what its weight shows. Notes are not saved."""

from torch import nn

NOTE_ATTRIBUTE = "_qlinear_xpu_note"


def set_note(layer: nn.Module, note: str) -> None:
    setattr(layer, NOTE_ATTRIBUTE, note)


def get_note(layer: nn.Module) -> str | None:
    return vars(layer).get(NOTE_ATTRIBUTE)
