"""The bytes in which steps reach the followers, on this machine or another."""

import io
import pickle
from dataclasses import fields
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

from paged_inference_engine import HostMemory
from paged_inference_engine.ops.records import CudnnChunk
from paged_inference_engine.run.chores import Chore
from paged_inference_engine.run.image_features import ImageMarks
from paged_inference_engine.run.layout import Layout, Shape
from paged_inference_engine.run.mrope import RopeRows
from paged_inference_engine.run.rank import Step
from paged_inference_engine.run.step_stream import LENGTH, encode_step, read_steps
from paged_inference_engine.schedule.plan import HostPage, Move, Transfer
from paged_inference_engine.schedule.segment import PageFormat
from paged_inference_engine.weights.adapter_file import Pair

SHAPE = Shape(rows=2, decodes=2, tiles=0, outputs=2, drafts=0, adapted=True)
CHUNK = CudnnChunk(slot=1, rows=range(3, 9), start=4, past=0, side=8, place=0)
MATRIX = torch.arange(6.0).reshape(2, 3)
FULL = Step(
    chore=Chore(action="wake", folder=Path("/weights"), level=2, tags=("weights",)),
    host_memory=(HostMemory(own=Path("/a"), siblings=(Path("/b"),), weights="w"), PageFormat(b"\xff", 64, 2)),
    moves=[Move(source=None, target=[1]), Move(source=[2], target=[3])],
    transfers=[Transfer(number=1, is_save=True, pages=[4], host_pages=[HostPage(0, 5, 6)])],
    uploads={2: {"q_proj": Pair(down=MATRIX.bfloat16(), up=MATRIX.T)}},
    changes=np.arange(6).reshape(3, 2).T,
    started_slots=[7],
    slots_with_tiles=[2],
    draft_passes=[SHAPE.blank()],
    image_marks=ImageMarks(
        rows=np.empty(0, np.int64),
        sees_until=None,
        rope=RopeRows(shifts=np.array([-3], np.int32), coordinates=np.empty((0, 3), np.int64)),
    ),
    layout=Layout(shape=SHAPE, data=np.arange(5, dtype=np.int32), samples=2, cudnn_chunks=[CHUNK], other_tiles=1),
)


def read(data):
    return list(read_steps(io.BytesIO(data)))


def test_every_field_arrives_with_its_type():
    left_out = [field.name for field in fields(Step) if repr(getattr(FULL, field.name)) in ("None", "[]", "{}")]
    assert left_out == ["image_tiles"]  # These never travel. Any new field needs a value above.
    full, empty = read(encode_step(FULL) + encode_step(Step()))
    assert repr(full) == repr(FULL)
    assert empty == Step()
    assert full.layout.data.flags.writeable  # Otherwise torch warns at every step.


def test_a_stream_that_is_cut_yields_only_whole_steps():
    data = encode_step(Step()) + encode_step(FULL)
    for end in len(data) - 1, len(encode_step(Step())) + 3:
        assert read(data[:end]) == [Step()]


@pytest.mark.parametrize(
    "body",
    [pickle.dumps(Step()), msgspec.msgpack.encode({"changes": ["|O", [1], bytes(8)]})],
    ids=["a pickle", "an array of objects"],
)
def test_nothing_but_a_steps_own_types_is_built(body):
    with pytest.raises(msgspec.DecodeError):
        read(LENGTH.pack(len(body)) + body)
