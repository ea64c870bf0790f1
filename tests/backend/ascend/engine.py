"""vLLM's engine on vllm-ascend's worker, in this process."""

import logging
import os
import traceback
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from tests.backend.cpu.models import TOLERANCE, assert_matches

# vllm-ascend's pages hold 128 tokens.
POSITIONS = {"max_position_embeddings": 512}
# The engine may stray this many times as far from float32 as PyTorch's own bfloat16 does.
ROUNDING = 2


def failure(test, arguments, dtype):
    """Run a test. Its traceback comes back as text, since not every exception can be pickled."""
    Engine.dtype = getattr(torch, dtype)
    try:
        test(**arguments)
    except BaseException:
        return traceback.format_exc()


@contextmanager
def chip_profile(family, *modules):
    """Have these modules of vllm-ascend, or else its platform, see another family of chips."""
    from vllm_ascend.device.hardware import AscendDeviceType
    from vllm_ascend.device.hardware_profile import get_hardware_profile

    profile = get_hardware_profile(AscendDeviceType[family])
    with ExitStack() as patches:
        for module in modules or ["platform"]:
            asked = f"vllm_ascend.{module}.get_current_hardware_profile"
            patches.enter_context(mock.patch(asked, return_value=profile))
        yield


def graphs(mode, sizes=None, **settings):
    if sizes:
        settings["cudagraph_capture_sizes"] = sizes
    return {"enforce_eager": False, "compilation_config": {"cudagraph_mode": mode, **settings}}


def one_by_one(logits):
    """The logits of a drafter that sees its own earlier drafts."""
    return lambda tokens, drafts: logits(torch.tensor([tokens + drafts[:-1]]))[0]


def speculation(method, **settings):
    settings.update(method=method, num_speculative_tokens=3)
    return {"speculative_config": settings, "disable_log_stats": False}


class Engine:
    dtype = torch.float32

    def __init__(self, model, compilation_config=(), ascend=(), **options):
        from vllm import LLM

        self.log = ""
        logging.getLogger("vllm.ascend_attn").addFilter(self._note)
        os.environ.update(ASCEND_ATTN_BACKEND="triton", VLLM_CACHE_ROOT=os.getcwd())
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_WORKER_MULTIPROC_METHOD="fork")
        defaults = {
            "dtype": self.dtype,
            "enforce_eager": True,
            "max_model_len": 512,
            "max_num_seqs": 4,
            "max_num_batched_tokens": 96,
            "kv_cache_memory_bytes": 16 << 20,
            "use_tqdm_on_load": False,
            "kernel_config": {"enable_jit_warmup": False},
            "compilation_config": {"mode": 0, "custom_ops": ["none"], **dict(compilation_config)},
            "additional_config": {
                "enable_cpu_binding": False,
                "ascend_log_path": ".",
                **dict(ascend),
            },
        }
        self.llm = LLM(str(model), **defaults | options)
        replay = torch.npu.NPUGraph.replay
        self._replay = torch.npu.NPUGraph.replay = mock.create_autospec(replay, side_effect=replay)

    def _note(self, record):
        self.log += record.getMessage() + "\n"

    @property
    def runner(self):
        return self.llm.llm_engine.model_executor.driver_worker.worker.model_runner

    @property
    def layers(self):
        context = self.runner.compilation_config.static_forward_context
        return [layer for layer in context.values() if hasattr(layer, "impl")]

    @property
    def replays(self):
        return self._replay.call_count

    def on_each_rank(self, function):
        return self.llm.collective_rpc(function)

    def forbid_the_host_wait(self):
        self.runner.num_computed_tokens_event = mock.NonCallableMock(spec=[])

    def counter(self, name):
        metrics = self.llm.get_metrics()
        return sum(metric.value for metric in metrics if metric.name == f"vllm:spec_decode_{name}")

    def embed(self, prompts):
        results = self.llm.embed([{"prompt_token_ids": p} for p in prompts], use_tqdm=False)
        return [torch.tensor(result.outputs.embedding) for result in results]

    def complete(self, prompts, max_tokens, lora=None, **inputs):
        """Greedy completions, in the form of the server's."""
        from vllm import SamplingParams

        sampling = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=5)
        batch = [{"prompt_token_ids": prompt, **inputs} for prompt in prompts]
        results = self.llm.generate(batch, sampling, lora_request=lora, use_tqdm=False)
        return [_choice(result) for result in results]

    def assert_matches(self, model, batch, max_tokens=4):
        return assert_matches(self, model, batch, max_tokens, self.tolerance(model, batch))

    def tolerance(self, model, batch):
        """On a log-probability. In 16 bits, it follows what rounding does to the reference."""

        def likely(tokens):
            exact, rounded = self.exact_and_rounded(model, torch.tensor([tokens]), use_cache=False)
            best = exact.logits.log_softmax(-1).topk(5)
            return best.values - rounded.logits.float().log_softmax(-1).gather(-1, best.indices)

        if self.dtype == torch.float32:
            return TOLERANCE
        return ROUNDING * max(likely([*prompt, *range(4, 20)]).abs().max() for prompt in batch)

    @torch.no_grad()
    def exact_and_rounded(self, function, *args, **kwargs):
        exact = function(*args, **kwargs)
        with torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
            return exact, function(*args, **kwargs)

    def assert_drafts_match(self, model, batch, draft_logits):
        """Verification hides a wrong draft, so compare each with `draft_logits` too."""
        drafted = self._record_drafts()
        self.assert_matches(model, batch, max_tokens=7)
        assert len(drafted) >= 2 * len(batch)
        for tokens, drafts in drafted:
            exact, rounded = self.exact_and_rounded(draft_logits, tokens, drafts)
            logits = exact[-len(drafts) :]
            behind = logits.amax(-1) - logits[range(len(drafts)), drafts]
            assert behind.max() <= ROUNDING * (exact - rounded).abs().max(), (
                f"drafted {drafts}, not {logits.argmax(-1).tolist()}, after {len(tokens)} tokens"
            )

    def _record_drafts(self):
        drafted, requests = [], self.runner.req_states
        propose = self.runner.speculator.propose

        def record(input_batch, *args, **kwargs):
            drafts = propose(input_batch, *args, **kwargs)
            width = kwargs["num_speculative_tokens"]
            for row, request in enumerate(input_batch.idx_mapping_np):
                length = requests.total_len.gpu[request]
                if width and length > requests.prefill_len.gpu[request]:
                    tokens = requests.all_token_ids.gpu[request, :length]
                    drafted.append((tokens.tolist(), drafts[row, :width].tolist()))
            return drafts

        self.runner.speculator.propose = record
        return drafted


def _choice(result):
    answer = result.outputs[0]
    top = [{f"id:{token}": p.logprob for token, p in step.items()} for step in answer.logprobs]
    return {
        "prompt_token_ids": result.prompt_token_ids,
        "token_ids": list(answer.token_ids),
        "logprobs": {"top_logprobs": top},
        "cached_tokens": result.num_cached_tokens,
    }
