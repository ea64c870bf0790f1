"""What a KV connector sees of our layers, for disaggregated prefill and decode."""

from tests.backend.ascend.engine import Engine
from tests.backend.cpu.models import prompts


def test_notice_and_window_come_between_each_write_and_its_attention(tmp_path):
    from vllm.distributed.kv_transfer import get_kv_transfer_group
    from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store import attention_fence

    from ascend_attn.launch import intercept
    from tests.backend.ascend.probe_model import save_probe

    model = save_probe(tmp_path, {}, {"shares": 0})
    transfer = {"kv_connector": "ExampleConnector", "kv_role": "kv_producer"}
    engine = Engine(tmp_path, kv_transfer_config=transfer)
    events = []

    def before_layer(name):
        gate = attention_fence.reset_attention_load_gate()
        gate.on_attention_enter = lambda: events.append("window")

    def run(launch):
        events.append(launch.kernel.__name__.removesuffix("_kernel"))
        launch.run()

    connector = get_kv_transfer_group()
    connector.wait_for_layer_load = before_layer
    connector.on_kv_cache_written = lambda name: events.append("notice")
    connector.save_kv_layer = lambda *_, **__: events.append("save")
    with intercept(run):
        engine.assert_matches(model, prompts(5), max_tokens=1)

    before, after = ["notice", "window"], ["attend", "join", "save"]
    assert events[-14:] == ["write", *before, "match", "list", "portion", *after, *before, *after]
