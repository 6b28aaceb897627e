"""An adapter folder, a `state_dict` and a pickle of one trained model, as a released version wrote them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ckpd_fast as ckpd

STORED = Path(__file__).parent / "v1" / "adapted"
ORIGINAL, OUTPUTS = (load_file(STORED / f"{name}.safetensors") for name in ("original", "outputs"))


def original():
    model = nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 5))
    model.load_state_dict(ORIGINAL)
    return model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["folder", "state_dict", "adapters of a state_dict", "pickle"])
def test_it_gives_the_same_outputs_and_can_be_saved_and_ejected(tmp_path, form):
    model, state = original(), load_file(STORED / "state.safetensors")
    if form == "folder":
        ckpd.load_adapter(model, STORED / "folder", freeze=True)
    elif form == "pickle":
        model = torch.load(STORED / "model.pt", weights_only=False)
    else:
        ckpd.inject(model, ckpd.decompose(model, ckpd.calibrate(model, [torch.randn(9, 6)]), 2, None), freeze=True)
        whole = form == "state_dict"
        model.load_state_dict({key: x for key, x in state.items() if whole or "_adapter" in key}, strict=whole)
    model.load_state_dict(model.state_dict())
    ckpd.save_adapter(model, tmp_path)
    ckpd.load_adapter(again := original(), tmp_path)
    for each in (model, again):
        torch.testing.assert_close(each(OUTPUTS["x"]), OUTPUTS["y"])
    ckpd.eject(model)
    torch.testing.assert_close(model.state_dict(), ORIGINAL, rtol=0, atol=0)
