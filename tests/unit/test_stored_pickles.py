"""No file of a stored optimizer state can run code."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from vlrl.training.stored_pickles import require_only_data

VERSION_1 = Path(__file__).parents[1] / "stored/format-1/run/checkpoints/step-000002/optimizer"


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def poison_index(folder, payload):
    (folder / ".metadata").write_bytes(pickle.dumps(payload))


def poison_entry(folder, payload):
    shutil.rmtree(folder)
    dcp.save({"steps": payload}, checkpoint_id=folder, no_dist=True)


def poison_megatrons_file(folder, payload):
    torch.save({"optimizer": payload}, folder / "common.pt")


@pytest.mark.parametrize("poison", [poison_index, poison_entry, poison_megatrons_file])
def test_code_is_refused_and_never_run(tmp_path, poison):
    folder = shutil.copytree(VERSION_1, tmp_path / "optimizer")
    require_only_data(folder)
    poison(folder, CreatesFile(tmp_path / "marker"))
    with pytest.raises(pickle.UnpicklingError, match="vlrl never stores"):
        require_only_data(folder)
    assert not (tmp_path / "marker").exists()


def test_an_index_cannot_change_the_classes_that_it_may_use(tmp_path):
    # GLOBAL Metadata, then BUILD with the slot state {"changed": 1}.
    program = b"ctorch.distributed.checkpoint.metadata\nMetadata\n(N}Vchanged\nK\x01stb."
    (tmp_path / ".metadata").write_bytes(program)
    with pytest.raises(pickle.UnpicklingError, match="changes a class"):
        require_only_data(tmp_path)
    assert not hasattr(dcp.Metadata, "changed")
