"""EleutherAI's lm-eval against a live router, on tasks that the test writes."""

import itertools
import json
import os
import subprocess

from huggingface_hub import snapshot_download

from demask_shard.models.loading.checkpoint import DEMO_MODEL
from demo.tasks import held_out
from demo.template import render_prompt
from tests.support.batches import jsonl
from tests.support.checkpoints import ROOT
from tests.support.servers import Stack, user

LM_EVAL = ROOT / ".venv-lm-eval" / "bin" / "lm_eval"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Argentina": "Buenos Aires"}


def write_tasks(folder, questions, delimiter):
    """Each question has a prompt, choices, and the number of the right one."""
    (folder / "questions.jsonl").write_bytes(jsonl(*questions))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "doc_to_text": "prompt",
        "target_delimiter": delimiter,
    }
    choosing = {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    }
    writing = {
        "output_type": "generate_until",
        "doc_to_target": "{{ choices[right] ~ '' }}",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 96},
        "metric_list": [{"metric": "exact_match"}],
    }
    for name, task in (("choosing", choosing), ("writing", writing)):
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))


def run_harness(folder, backend, **arguments):
    """Returns each task's answers, in the order of the questions."""
    output = folder / backend
    flags = {
        "--model": backend,
        "--model_args": ",".join(f"{name}={value}" for name, value in arguments.items()),
        "--include_path": folder,
        "--tasks": "choosing,writing",
        "--device": "cpu",
        "--output_path": output,
    }
    command = [LM_EVAL, "--log_samples", *(word for pair in flags.items() for word in pair)]
    # It inherits no proxy and no key, so nothing goes anywhere but to the router.
    environment = {"HOME": str(folder), "HF_HUB_OFFLINE": "1", "PATH": os.defpath}
    subprocess.run(command, env=environment, cwd=folder, check=True)
    answers = {}
    for task in ("choosing", "writing"):
        [path] = output.rglob(f"samples_{task}_*.jsonl")
        samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda s: s["doc_id"])
        answers[task] = [sample["filtered_resps"] for sample in samples]
    return answers


def run_served(folder, stack, tokenizer):
    url = f"{stack.router.http_url}/completions"
    name = stack.client.model_info().name
    return run_harness(folder, "local-completions", model=name, base_url=url, tokenizer=tokenizer)


def test_the_demo_model_chooses_and_writes_the_right_answers(tmp_path):
    examples = [example for example in held_out(18) if example.task == "sort"]
    questions = []
    for number, example in enumerate(examples):
        first, *others = example.answer.split(", ")
        choices = [", ".join([*others, first]), ", ".join(reversed([first, *others]))]
        choices.insert(number % 3, example.answer)
        prompt = render_prompt(user(example.prompt), tools=[])
        questions.append({"prompt": prompt, "choices": choices, "right": number % 3})
    write_tasks(tmp_path, questions, delimiter="")
    with Stack(1, {"http_port": 0}) as stack:
        answers = run_served(tmp_path, stack, DEMO_MODEL)

    assert answers["writing"] == [[example.answer] for example in examples]
    for question, scores in zip(questions, answers["choosing"], strict=True):
        logprobs = [float(logprob) for logprob, _ in scores]
        assert logprobs.index(max(logprobs)) == question["right"]
        assert [is_greedy == "True" for _, is_greedy in scores].index(True) == question["right"]


def test_smollm2_gets_the_scores_and_the_answers_of_the_harnesss_own_back_end(tmp_path):
    folder = snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])
    questions = [
        {"prompt": f"The capital of {country} is", "choices": [*CAPITALS.values()], "right": number}
        for number, country in enumerate(CAPITALS)
    ]
    write_tasks(tmp_path, questions, delimiter=" ")
    expected = run_harness(tmp_path, "hf", pretrained=folder, dtype="float32")
    with Stack(1, {"http_port": 0}, model=SMOLLM) as stack:
        actual = run_served(tmp_path, stack, folder)

    assert actual["writing"] == expected["writing"]
    ours, theirs = ([*itertools.chain(*each["choosing"])] for each in (actual, expected))
    assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]
    errors = [abs(float(a) - float(b)) for (a, _), (b, _) in zip(ours, theirs, strict=True)]
    print(f"largest difference of {len(errors)} log-likelihoods: {max(errors):.1e}")
    assert max(errors) < 1e-3
