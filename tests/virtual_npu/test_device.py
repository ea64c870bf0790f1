"""The virtual NPU rejects what a chip would. Otherwise the other tests could not fail."""

import pytest
import torch

from ascend_attn import Geometry
from ascend_attn.launch import intercept
from ascend_attn.samples import WriteSample


def record_write():
    sample, launches = WriteSample(Geometry(4, 2, 64, 128, torch.bfloat16)), []
    with intercept(launches.append):
        sample.run()
    return sample, launches[0]


def replace_argument(launch, name, value):
    index = launch.kernel.arg_names.index(name)
    return launch._replace(args=(*launch.args[:index], value, *launch.args[index + 1 :]))


def test_bad_arguments_fail_in_the_launcher_or_on_the_device():
    sample, launch = record_write()
    with pytest.raises(TypeError, match="'NoneType' object cannot be interpreted as an integer"):
        replace_argument(launch, "key_head", None).run()
    for name, value, message in [
        ("key", sample.tensors[0].cpu(), "not in an allocation of the NPU"),
        ("key_token", 1 << 20, "address outside its buffer"),
    ]:
        replace_argument(launch, name, value).run()
        with pytest.raises(RuntimeError, match=message):
            torch.npu.synchronize()
    with pytest.raises(RuntimeError, match="on the same device"):
        sample.tensors[0] + sample.tensors[0].cpu()


def test_a_graph_runs_only_when_replayed_and_holds_raw_addresses():
    (sample, launch), graph = record_write(), torch.npu.NPUGraph()
    key = sample.tensors[0].clone()
    with torch.npu.graph(graph):
        replace_argument(launch, "key", key).run()
        with pytest.raises(RuntimeError, match="during graph capture"):
            key.sum().item()
    assert sample.mismatch() is not None
    graph.replay()
    assert sample.mismatch() is None

    stale, key = torch.npu.NPUGraph(), sample.tensors[0].clone()
    with torch.npu.graph(stale):
        replace_argument(launch, "key", key).run()
    del key
    with pytest.raises(RuntimeError, match="not in an allocation of the NPU"):
        stale.replay()
