"""lm-eval must score a model through the server as it does through transformers."""

import json
from pathlib import Path

import lm_eval
import pytest
from serving import Server

PROSE = Path(__file__).parents[2] / "real/prose.txt"
# The right answer comes first.
QUESTIONS = {
    "What is the capital of Norway?": ["Oslo", "Zürich", "Lima"],
    "Which gas do plants take in?": ["Carbon dioxide", "Helium", "Neon"],
    "How many legs has a spider?": ["Eight", "Six", "Ten"],
    "What is 7 times 6?": ["42", "36", "48"],
    "Which planet is nearest to the Sun?": ["Mercury", "Mars", "Saturn"],
    "What do bees make?": ["Honey", "Silk", "Milk"],
    "Which language is spoken in São Paulo?": ["Portuguese", "Spanish", "日本語"],
    "At what temperature does water freeze?": ["0 °C", "50 °C", "100 °C"],
    "Who wrote Hamlet?": ["William Shakespeare", "Jane Austen", "Homer"],
    "Which is the largest ocean?": ["The Pacific", "The Atlantic", "The Arctic"],
    "What is the opposite of narrow?": ["Wide", "Thin", "Short"],
    "Which metal is liquid in a warm room?": ["Mercury", "Iron", "Copper"],
}


def tasks(folder):
    def task(name, rows, **fields):
        file = folder / f"{name}.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = {"data_files": {"test": str(file)}, "cache_dir": str(folder)}
        source = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        return {"task": name} | source | fields

    quiz = [{"question": question, "answers": answers} for question, answers in QUESTIONS.items()]
    asking = {"doc_to_text": "Question: {{question}}\nAnswer:"}
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "answers", "doc_to_target": 0}
    writing = {"output_type": "generate_until", "doc_to_target": "{{answers[0]}}"}
    writing["generation_kwargs"] = {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False}
    reading = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    return [
        task("choose", quiz, **asking, **choosing),
        task("write", quiz, **asking, **writing),
        task("read", [{"text": PROSE.read_text()[:800]}], **reading),
    ]


def evaluate(kind, arguments, task_list):
    """Each task's answers, and the accuracy of the choices."""
    results = lm_eval.simple_evaluate(kind, arguments, task_list, device="cpu")
    found = {
        task: [answer for sample in samples for answer in sample["filtered_resps"]]
        for task, samples in results["samples"].items()
    }
    found["scores"], found["are_greedy"] = zip(*found["choose"], strict=True)
    found["accuracy"] = results["results"]["choose"]["acc,none"]
    return found


def through_transformers(model, dtype, task_list):
    return evaluate("hf", {"pretrained": str(model), "dtype": dtype}, task_list)


def through_server(moerun, model, device, task_list):
    with Server(moerun, model, "--device", device) as server:
        arguments = {"model": "any", "base_url": f"{server.url}/v1/completions"}
        arguments |= {"tokenizer_backend": "remote", "num_concurrent": 4}
        return evaluate("local-completions", arguments, task_list)


def largest_gap(name, found, expected):
    gap = max(abs(a - b) for a, b in zip(found["scores"], expected["scores"], strict=True))
    print(f"{name}: accuracy {found['accuracy']:.3f}, largest gap {gap:.1e} nats")
    return gap


@pytest.fixture(scope="module")
def expected(smollm2, tmp_path_factory):
    return through_transformers(smollm2, "float32", tasks(tmp_path_factory.mktemp("tasks")))


def test_reference_gives_the_scores_and_texts_of_transformers(moerun, smollm2, expected, tmp_path):
    found = through_server(moerun, smollm2, "reference", tasks(tmp_path))
    assert largest_gap("reference", found, expected) < 1e-3
    assert found["read"] == pytest.approx(expected["read"], rel=1e-5)
    for name in ("accuracy", "are_greedy", "write"):
        assert found[name] == expected[name]


def test_the_cpu_is_closer_than_transformers_in_bfloat16(moerun, smollm2, expected, tmp_path):
    found = through_server(moerun, smollm2, "cpu", tasks(tmp_path)[:1])
    rounded = through_transformers(smollm2, "bfloat16", tasks(tmp_path)[:1])
    assert largest_gap("cpu", found, expected) < largest_gap("bfloat16", rounded, expected)
    assert found["accuracy"] == expected["accuracy"]
