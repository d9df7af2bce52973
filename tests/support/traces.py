import json

from tests.support.checkpoints import DATA


def load_traces(family):
    cases = json.loads((DATA / "traces" / f"{family}.json").read_text())["cases"]
    return [case for case in cases if options_of(case)["rule"] in ("threshold", "fixed")]


def options_of(case):
    """A trace's settings as keywords of Client.generate."""
    params = case["params"]
    options = {name: params[name] for name in ("block_length", "threshold", "steps", "early_stop") if name in params}
    rule = "credit" if params.get("use_credit") else params.get("parallel_decoding", "threshold")
    stops = {"ignore_eos": True, "stop_token_ids": [params["eos_id"]]}
    return {"rule": rule, "max_tokens": params["gen_length"], **stops, **options}


def assert_matches(reply, case):
    finish_reason = {"eos": "stop", "length": "length"}[case["finish"]]
    expected = (case["expected"], finish_reason, case["steps"])
    assert (reply.token_ids, reply.finish_reason, reply.stats.steps) == expected, case["name"]


def assert_traces_hold(stack, cases):
    """Alone, and then all at once."""
    requests = [(case["prompt"], options_of(case)) for case in cases]
    for case, (prompt, options) in zip(cases, requests, strict=True):
        assert_matches(stack.client.generate(prompt, **options), case)
    for case, reply in zip(cases, stack.generate_all(requests), strict=True):
        assert_matches(reply, case)
