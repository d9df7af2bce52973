import json

from demask import Options
from tests.support.checkpoints import DATA

FAMILIES = ["llada2", "llada", "llada_moe"]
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
    params = case["params"]
    defaults = {} if params.get("use_bd", True) or params.get("cache") == "" else DINFER_DEFAULTS
    options = defaults | {
        name: value for name, value in params.items() if name in Options.__annotations__
    }
    rule = "credit" if params.get("use_credit") else params.get("parallel_decoding", "threshold")
    stops = {"ignore_eos": True, "stop_token_ids": [params["eos_id"]]}
    if rule != "fixed":
        options.setdefault("threshold", 0.9)
    return {"rule": rule, "max_tokens": params["gen_length"], "logprobs": True, **stops, **options}


def assert_matches(reply, case):
    finish_reason = {"eos": "stop", "length": "length"}[case["finish"]]
    expected = (case["expected"], finish_reason, case["steps"])
    assert (reply.token_ids, reply.finish_reason, reply.stats.steps) == expected, case["name"]
    last_written = {
        offset: step for step, writes in enumerate(case["order"]) for offset, _ in writes
    }
    assert reply.fixed_at == [last_written[offset] for offset in range(len(reply.token_ids))], case[
        "name"
    ]


def assert_traces_hold(stack, cases):
    """Alone, and then all at once."""
    requests = [(case["prompt"], options_of(case)) for case in cases]
    for case, (prompt, options) in zip(cases, requests, strict=True):
        assert_matches(stack.client.generate(prompt, **options), case)
    for case, reply in zip(cases, stack.generate_all(requests), strict=True):
        assert_matches(reply, case)
