"""Constrained decoding in the engine, under every loop and rule."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest
from tokenizers import Tokenizer

from demask_shard.decoding.answer import Finish
from demask_shard.decoding.rules import RULES
from demask_shard.models.loading.checkpoint import DEMO_MODEL
from demask_shard.scheduling.messages import Failure
from demo import tasks
from demo.template import render_prompt
from demo.tokenizer import MASK_ID
from tests.support.checkpoints import EOS, MASK, llama_checkpoint, random_prompt
from tests.support.engines import answers, join_updates, make_engine, request
from tests.support.grammars import PEOPLE, PERSON, Vocabulary, random_schema, small_vocabulary
from tests.support.servers import user
from tests.support.ways import OWN_WAYS

SMOOTHED = {"cache": "dual", "prefix_look": 4, "after_look": 4, "cont_weight": 0.3}
# By checkpoint, the settings that its loop runs under.
WAYS = {
    "llada2": [{"rule": rule} for rule in RULES],
    "llada": [
        *({"rule": name} for name, rule in RULES.items() if not rule.revises),
        {"cache": "prefix"},
        SMOOTHED,
    ],
    "llama": [{}],
    "demo": [{"rule": rule, "block_length": 32} for rule in RULES],
    **{way: [settings] for way, (_, settings) in OWN_WAYS.items()},
}
MIA = "Convert to JSON: Mia, 27, is a pilot in Tokyo."


class Model:
    def __init__(self, name, folder, vocabulary, **options):
        self.name = name
        self.vocabulary = vocabulary
        self.driver = make_engine(folder, vocabulary.mask_id, vocabulary.tokenizer, **options)

    def request(self, prompt, grammar="", max_tokens=96, **settings):
        if isinstance(prompt, str):
            prompt = self.vocabulary.encode(render_prompt(user(prompt), tools=[]))
        stop_ids = self.vocabulary.stop_ids
        return request(prompt, max_tokens, stop_ids, logprobs=True, grammar=grammar, **settings)

    def random_case(self, seed):
        """A generated schema, and a request under it."""
        rng = random.Random(seed)
        schema = random_schema(rng)
        settings = {
            "block_length": rng.choice([3, 8, 16]),
            "temperature": rng.choice([0, 0.7, 3, 100]),
            "seed": seed,
            "threshold": rng.choice([0, 0.5, 0.9]),
            "steps": 2,
            "max_post_edit_steps": 2,
            "penalty_lambda": rng.choice([0, 2]),
        }
        ways = WAYS[self.name]
        prompt = MIA if self.name == "demo" else random_prompt(rng.randint(1, 20), seed)
        grammar = self.vocabulary.schema_grammar(schema, any_key_order=rng.random() < 0.3)
        return schema, self.request(prompt, grammar, **settings | ways[seed % len(ways)])

    def answer(self, one):
        return answers(self.driver, [one])[0]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    backend = Tokenizer.from_file(str(DEMO_MODEL / "tokenizer.json"))
    llama = llama_checkpoint(tmp_path_factory.mktemp("llama"))
    return {
        "llada2": Model("llada2", "llada2", small_vocabulary()),
        "llada": Model("llada", "llada", small_vocabulary()),
        "llama": Model("llama", llama, small_vocabulary()),
        "demo": Model("demo", DEMO_MODEL, Vocabulary(backend, [0, 2], MASK_ID, size=1024)),
        **{way: Model(way, family, small_vocabulary()) for way, (family, _) in OWN_WAYS.items()},
    }


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        *((name, 12) for name in WAYS if name not in OWN_WAYS),
        *(pytest.param(name, 12, marks=pytest.mark.slow) for name in OWN_WAYS),
        *(
            pytest.param(name, 40 if name in OWN_WAYS else 250, marks=pytest.mark.long)
            for name in WAYS
        ),
    ],
)
def test_every_finished_answer_is_valid_and_every_other_a_valid_prefix(models, name, runs):
    model = models[name]
    cases = [model.random_case(seed) for seed in range(runs)]
    finished = 0
    for (schema, one), answer in zip(
        cases, answers(model.driver, [one for _, one in cases]), strict=True
    ):
        assert not answer.failure
        matcher = model.vocabulary.matcher(one.grammar)
        assert matcher.consume(answer.token_ids) == len(answer.token_ids)
        if answer.finish is Finish.STOP:
            jsonschema.validate(json.loads(model.vocabulary.decode(answer.token_ids)), schema)
            finished += 1
    print(f"{finished} of {runs} finished")
    assert finished >= runs / 4  # Random weights often fill max_tokens with white space.


# The demo model was not trained to revise, so its free answers under those rules are not valid.
@pytest.mark.parametrize("rule", [name for name, rule in RULES.items() if not rule.revises])
def test_an_answer_that_was_valid_anyway_keeps_its_tokens_and_its_steps(models, rule):
    demo = models["demo"]
    prompts = [example.prompt for example in tasks.held_out(9) if example.task == "json"]
    free = [demo.request(prompt, max_tokens=160, rule=rule, steps=8) for prompt in prompts]
    grammar = demo.vocabulary.schema_grammar(PEOPLE)
    expected = answers(demo.driver, free)
    constrained = answers(demo.driver, [replace(one, grammar=grammar) for one in free])
    for answer, without in zip(constrained, expected, strict=True):
        jsonschema.validate(json.loads(demo.vocabulary.decode(without.token_ids)), PEOPLE)
        assert (answer.token_ids, answer.fixed_at) == (without.token_ids, without.fixed_at)
        assert answer.stats.steps == without.stats.steps


@pytest.mark.parametrize("name", ["llada2", "llada", "llama"])
def test_a_grammar_that_allows_any_token_changes_nothing_under_any_rule(models, name):
    model = models[name]
    for way in WAYS[name]:
        free = model.request(random_prompt(5), max_tokens=20, block_length=8, steps=3, **way)
        expected = model.answer(free)
        answer = model.answer(replace(free, grammar="start: <[0-509]>*"))
        assert (answer.token_ids, answer.fixed_at) == (expected.token_ids, expected.fixed_at)


@pytest.mark.parametrize("way", OWN_WAYS)
def test_a_grammar_that_allows_the_free_answer_changes_nothing_in_a_familys_own_way(models, way):
    model = models[way]
    free = model.request(random_prompt(5), max_tokens=20, **WAYS[way][0])
    expected = model.answer(free)
    text = " | ".join(f"<[{token_id}]>" for token_id in set(expected.token_ids) - {EOS})
    answer = model.answer(replace(free, grammar=f"start: ({text})*"))
    assert (answer.token_ids, answer.fixed_at) == (expected.token_ids, expected.fixed_at)


@pytest.mark.slow
@pytest.mark.parametrize("way", [way for way in OWN_WAYS if way != "scheduled"])
def test_preemption_changes_no_constrained_token_in_a_familys_own_way(models, way):
    model = models[way]
    one = model.request([1], "start: /[a-f]{3}-[0-9]{12}/", max_tokens=24, **WAYS[way][0])
    expected = model.answer(one)
    assert re.fullmatch("[a-f]{3}-[0-9]{12}", model.vocabulary.decode(expected.token_ids))

    driver = make_engine(OWN_WAYS[way][0], tokenizer=model.vocabulary.tokenizer, max_running=1)
    driver.add(one)
    updates, forwards = [], 0
    while not driver.idle:
        updates += driver.step()
        job = driver.engine.groups.jobs.get(one.key)
        forwards += bool(job and job.is_running)
        if job and job.is_running and forwards in (2, 8, 15):
            driver.add(model.request([1], max_tokens=1, priority=-1, **WAYS[way][0]))
    answer = join_updates(updates)[one.key]
    assert answer.stats.preemptions
    assert answer.token_ids == expected.token_ids


def test_a_rejected_value_is_replaced_and_the_rest_stays_right(models):
    demo = models["demo"]
    person = PERSON | {"properties": PERSON["properties"] | {"city": {"enum": ["Oslo", "Rome"]}}}
    grammar = demo.vocabulary.schema_grammar({"type": "array", "items": person})
    answer = demo.answer(demo.request(MIA, grammar))
    [mia] = json.loads(demo.vocabulary.decode(answer.token_ids))
    assert mia.pop("city") in ("Oslo", "Rome")
    assert mia == {"name": "Mia", "age": 27, "job": "pilot"}
    assert answer.stats.steps < len(answer.token_ids) / 3
    # The model would not have chosen that city, and its log-probability says so.
    assert min(answer.logprobs) < -3


def test_forced_tokens_cost_no_step_and_are_certain(models):
    model = models["llada2"]
    text = "Mia is a pilot in Tokyo."
    one = model.request(random_prompt(32), f'start: "{text}"', threshold=0, block_length=32)
    answer = model.answer(one)
    assert (model.vocabulary.decode(answer.token_ids), answer.finish) == (text, Finish.STOP)
    assert answer.stats.steps == 1
    assert set(answer.logprobs) == {0}


@pytest.mark.parametrize("name", ["llada2", "llada", "llama"])
def test_an_answer_goes_on_from_any_commit_as_it_would_have(models, name):
    model = models[name]
    # A request that moves starts its smoothing afresh, with or without a grammar.
    cases = [one for _, one in map(model.random_case, range(6)) if not one.settings.cont_weight]
    wholes = answers(model.driver, cases)
    remainders = []
    for one, whole in zip(cases, wholes, strict=True):
        block_length = one.settings.block_length
        first = -len(one.prompt) % block_length if name == "llada2" else 0
        for done in range(first or block_length, len(whole.token_ids), block_length)[:2]:
            moved = request([]).key
            prompt = one.prompt + whole.token_ids[:done]
            fields = {"prompt": prompt, "max_tokens": one.max_tokens - done, "answer_tokens": done}
            remainders.append((replace(one, key=moved, **fields), whole.token_ids[done:]))
    assert remainders
    resumed = answers(model.driver, [one for one, _ in remainders])
    assert [answer.token_ids for answer in resumed] == [rest for _, rest in remainders]


def test_a_causal_model_gives_the_same_answer_with_any_number_of_guesses(models):
    model = models["llama"]
    cases = [model.random_case(seed)[1] for seed in range(6)]
    one_by_one = [replace(one, settings=replace(one.settings, block_length=1)) for one in cases]
    expected = [answer.token_ids for answer in answers(model.driver, one_by_one)]
    assert [answer.token_ids for answer in answers(model.driver, cases)] == expected


@pytest.mark.slow
def test_preemption_and_free_neighbours_change_no_token(models):
    model = models["llada2"]
    cases = [model.random_case(seed)[1] for seed in range(6)]
    cases += [request(random_prompt(20, seed), 60, block_length=16) for seed in range(3)]
    expected = [model.answer(one).token_ids for one in cases]
    crowded = Model("llada2", "llada2", model.vocabulary, kv_tokens=256, context_length=128)
    together = answers(crowded.driver, cases[::-1])[::-1]
    assert [answer.token_ids for answer in together] == expected
    assert any(answer.stats.preemptions for answer in together[:6])


@pytest.mark.parametrize("name", ["llada2", "llada", "llama"])
@pytest.mark.parametrize(
    "grammar",
    ["start: missing", f'start: "a" <[{MASK}]>', f'start: "a" <[{EOS}]> "b"'],
    ids=["invalid", "needs the mask", "needs a stop id"],
)
def test_a_grammar_that_cannot_go_on_fails_its_own_request_alone(models, name, grammar):
    model = models[name]
    neighbour = model.request(random_prompt(5), max_tokens=16, block_length=8)
    expected = model.answer(neighbour).token_ids
    failed, other = answers(model.driver, [model.request([1], grammar, block_length=8), neighbour])
    assert failed.failure is Failure.GRAMMAR
    assert MASK not in failed.token_ids
    assert other.token_ids == expected


def test_a_request_can_be_cancelled_while_its_grammar_compiles(models):
    model = models["llada2"]
    one = model.request([1], 'start: "a"')
    model.driver.add(one)
    model.driver.cancel(one.key)
    assert model.driver.step() == []
    assert model.driver.idle
