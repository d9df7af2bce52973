import json

from demask import Options
from tests.support.checkpoints import DATA

FAMILIES = ["llada2", "llada", "llada_moe"]
# The traces of those follow dInfer's decoders, and the traces of these their own authors' loops.
OWN_FAMILIES = ["llada2_2", "nemotron", "dream", "sdar_moe", "fast_dllm", "gemma"]
RENAMED = {"score": "rank_by", "eps": "schedule_eps", "adapter": "draft_adapter"}
DINFER_DEFAULTS = {
    "cache": "dual",
    "cont_weight": 0.3,
    "prefix_look": 16,
    "after_look": 16,
    "warmup_steps": 4,
}


def load_traces(family):
    return json.loads((DATA / "traces" / f"{family}.json").read_text())["cases"]


def options_of(case):
    """A trace's settings as keywords of Client.generate."""
    params = {RENAMED.get(name, name): value for name, value in case["params"].items()}
    defaults = {} if params.get("use_bd", True) or params.get("cache") == "" else DINFER_DEFAULTS
    options = defaults | {
        name: value for name, value in params.items() if name in Options.__annotations__
    }
    options |= {"max_tokens": params["gen_length"], "logprobs": True}
    if "eos_id" in params:
        options |= {"ignore_eos": True, "stop_token_ids": [params["eos_id"]]}
    if "canvases" in case or params.get("loop") == "speculative":
        return options

    rule = "credit" if params.get("use_credit") else params.get("parallel_decoding", "threshold")
    if rule not in ("fixed", "scheduled"):
        options.setdefault("threshold", 0.9)
    return {"rule": rule, **options}


def assert_matches(reply, case):
    finish_reason = {"eos": "stop", "length": "length"}[case["finish"]]
    expected = (case["expected"], finish_reason, case["steps"])
    assert (reply.token_ids, reply.finish_reason, reply.stats.steps) == expected, case["name"]
    last_written = _last_written(case)
    fixed_at = [last_written[offset] for offset in range(len(reply.token_ids))]
    assert reply.fixed_at == fixed_at, case["name"]


def _last_written(case):
    """The step that last changed each position of the answer."""
    if "order" in case:
        return {offset: step for step, writes in enumerate(case["order"]) for offset, _ in writes}
    steps = [(number, step) for number, canvas in enumerate(case["canvases"]) for step in canvas]
    tokens, last_written = {}, {}
    for step_number, (canvas_number, step) in enumerate(steps):
        for offset, token_id in enumerate(step["top"], canvas_number * len(step["top"])):
            if tokens.get(offset) != token_id:
                tokens[offset], last_written[offset] = token_id, step_number
    return last_written


def assert_traces_hold(stack, cases):
    """Alone, and then all at once."""
    requests = [(case["prompt"], options_of(case)) for case in cases]
    for case, (prompt, options) in zip(cases, requests, strict=True):
        assert_matches(stack.client.generate(prompt, **options), case)
    for case, reply in zip(cases, stack.generate_all(requests), strict=True):
        assert_matches(reply, case)
