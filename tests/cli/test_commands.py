"""Each command, driven as a user would, on the oracle's tiny checkpoints."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
CASE = ROOT / "tests/oracle/cases/qwen3_moe-mlx"
FLOAT_CASE = ROOT / "tests/oracle/cases/qwen3_moe-hf"
REFERENCE = ("--device", "reference")
CPU = ("--device", "cpu", "--threads", "1")
COMMANDS = ["generate", "chat", "tokenize", "inspect", "trace", "compare", "bench", "tune"]
RATES = re.compile(r"prefill: (\d+) tokens?, [\d.]+ tok/s; decode: (\d+) tokens?, [\d.]+ tok/s\n$")
CLEAN_ENV = {name: value for name, value in os.environ.items() if not name.startswith("MOERUN_")}
CLEAN_ENV["HF_HUB_OFFLINE"] = "1"


@pytest.fixture
def run(moerun, tmp_path):
    """Runs the program in the test's folder, and checks its exit status."""

    def run(*args, status=0, env=None):
        result = subprocess.run(
            [moerun, *map(str, args)],
            capture_output=True,
            cwd=tmp_path,
            env=CLEAN_ENV | (env or {}),
            timeout=120,
        )
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        assert result.returncode == status, result.stderr
        return result

    return run


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode())
        return name

    return write


@pytest.fixture
def model(tmp_path):
    """A copy of the checkpoint, for a test to change."""
    return shutil.copytree(CASE, tmp_path / "my modèl", copy_function=shutil.copyfile)


def edit_json(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def rows_of(trace):
    return [line.split("\t") for line in trace.splitlines() if not line.startswith("#")]


def token_counts(result):
    return tuple(map(int, RATES.search(result.stderr).groups()))


class TestUsage:
    def test_help_and_version(self, run):
        assert all(command in run("--help").stdout for command in COMMANDS)
        assert "generate" in run(status=2).stderr
        assert re.fullmatch(r"moerun \d+\.\d+\.\d+\n", run("--version").stdout)

    @pytest.mark.parametrize("command", COMMANDS)
    def test_help_has_an_example_and_the_manual_has_its_flags(self, run, command):
        text = run(command, "--help").stdout
        assert f"  moerun {command} " in text
        manual = (ROOT / "docs/commands.md").read_text()
        assert set(re.findall(r"--[a-z-]+", text)) <= set(re.findall(r"--[a-z-]+", manual))

    @pytest.mark.parametrize(
        ("line", "named"),
        [
            ("frobnicate", "frobnicate"),
            ("generate M", "--prompt"),
            ("generate M -p x -n 0", "-n"),
            ("generate M -p x --temperature nan", "--temperature"),
            ("generate M -p x --top-p 1.5", "--top-p"),
            ("generate M -p x --seed -1", "--seed"),
            ("generate M -p x --think maybe", "--think"),
            ("generate M -p x --raw --system y", "--system"),
            ("generate M -p x --device tpu", "--device"),
            ("generate M -p x --quantize q99", "--quantize"),
            ("chat", "MODEL"),
            ("chat M --raw", "--raw"),
            ("tokenize M", "--text or --request"),
            ("tokenize M --text a --render", "--render"),
            ("inspect", "MODEL or --synthetic"),
            ("inspect M --synthetic c.json", "--synthetic"),
            ("inspect M --layers 2", "--layers"),
            ("inspect M --context 99999999999", "--context"),
            ("trace M", "--text or --ids"),
            ("trace M --ids a --width 0", "--width"),
            ("trace M --ids a --unknown", "--unknown"),
            ("compare a.tsv", "B"),
            ("bench M -p 0 -n 0", "nothing to measure"),
            ("bench M -p 8,,9", "-p"),
            ("bench M --vs PATH=1", "PATH"),
            ("bench M --vs MOERUN_FUSED_MOE", "VAR=VALUE"),
        ],
    )
    def test_wrong_usage_exits_2(self, run, line, named):
        result = run(*line.split(), status=2)
        assert named in result.stderr
        assert not result.stdout

    def test_a_bad_variable_is_named(self, run):
        result = run("inspect", CASE, *CPU, status=1, env={"MOERUN_FUSED_MOE_MAX_DFF": "wide"})
        assert "MOERUN_FUSED_MOE_MAX_DFF" in result.stderr

    def test_a_full_disk_is_an_error(self, moerun):
        with open("/dev/full", "w") as full:
            command = [moerun, "inspect", CASE, *REFERENCE]
            result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
        assert result.returncode == 1
        assert "standard output" in result.stderr


class TestGenerate:
    PROMPT = "Hello there"

    @pytest.fixture
    def generate(self, run, model):
        def generate(*flags, prompt=self.PROMPT, **options):
            return run("generate", model, *REFERENCE, "-p", prompt, *flags, **options)

        return generate

    @pytest.fixture
    def greedy_ids(self, run, write):
        """The best continuation of the raw prompt, by `trace`."""
        ids = run("tokenize", CASE, "--text", write("prompt", self.PROMPT)).stdout.split()
        for _ in range(8):
            trace = run("trace", CASE, *REFERENCE, "--ids", write("ids", " ".join([*ids, "0"])))
            ids.append(rows_of(trace.stdout)[-1][4].split(",")[0])
        return [int(token) for token in ids[-8:]]

    def test_a_greedy_reply_follows_the_logits(self, generate, greedy_ids):
        tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(f"{CASE}/tokenizer.json")
        result = generate("--raw", "-n", 8)
        assert result.stdout == tokenizer.decode(greedy_ids, skip_special_tokens=False) + "\n"
        assert token_counts(result) == (len(self.PROMPT), 7)

    def test_a_stop_token_ends_the_reply_unseen(self, generate, model, greedy_ids):
        count = greedy_ids.index(greedy_ids[-1])
        expected = generate("--raw", "-n", count).stdout
        edit_json(model / "generation_config.json", eos_token_id=[greedy_ids[-1]])
        assert generate("--raw").stdout == expected

    def test_a_stop_string_ends_the_reply(self, generate):
        flags = ("-n", 200, "--temperature", 1, "--seed", 3)
        whole = generate(*flags).stdout
        stop = re.search(r"[!-~]{2}", whole[3:]).group()
        result = generate(*flags, "--stop", "[no,such]", "--stop", stop)
        assert result.stdout == whole[: whole.index(stop)] + "\n"
        assert token_counts(result)[1] < 199

    @pytest.mark.parametrize("flag", ["--top-k=40", "--top-p=0.99", "--min-p=0.001"])
    def test_a_filter_asks_for_sampling(self, generate, flag):
        flags = ("-n", 24, "--seed", 1, flag)
        greedy = generate("-n", 24).stdout
        assert generate(*flags).stdout == generate(*flags, "--temperature", 1).stdout != greedy
        assert generate(*flags, "--temperature", 0).stdout == greedy

    def test_a_config_may_hold_pythons_infinity(self, generate, model):
        expected = generate("-n", 8).stdout
        edit_json(model / "config.json", note='Infinity \\" Infinity\\', limit=[0.0, float("inf")])
        assert generate("-n", 8).stdout == expected

    def test_says_when_quantizing_leaves_the_experts(self, generate):
        assert "stays q4: q2 applies only" in generate("-n", 1, "--quantize", "q2").stderr
        assert "warning" not in generate("-n", 1, "--quantize", "q4").stderr

    def test_sampling_defaults_come_from_the_checkpoint(self, generate, model):
        greedy = generate("-n", 24).stdout
        sampled = generate("-n", 24, "--temperature", 1.5, "--top-k", 40, "--seed", 1).stdout
        assert sampled != greedy
        edit_json(model / "generation_config.json", do_sample=True, temperature=1.5, top_k=40)
        assert generate("-n", 24, "--seed", 1).stdout == sampled
        assert generate("-n", 24, "--seed", 2).stdout != sampled
        for flag in ("--temperature=0", "--top-k=1", "--top-p=0.0001", "--min-p=1"):
            assert generate("-n", 24, flag).stdout == greedy

    @pytest.mark.parametrize("kind", ["repetition", "presence", "frequency"])
    def test_a_penalty_changes_the_reply(self, generate, kind):
        assert generate("-n", 60, f"--{kind}-penalty", 50).stdout != generate("-n", 60).stdout

    @pytest.mark.parametrize("prompt", ["[a, b]", "--raw", "{}", "%%", "é {{ 1 }} ", ""])
    def test_the_template_gets_the_messages_as_typed(self, generate, write, prompt):
        template = write(
            "t.jinja",
            "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}{{ enable_thinking }}",
        )
        flags = ("--chat-template", template, "--system", "Be brief", "--think", "off")
        chat = generate("-n", 6, *flags, prompt=prompt)
        raw = generate("-n", 6, "--raw", prompt=f"system=Be brief;user={prompt};False")
        assert (chat.stdout, token_counts(chat)) == (raw.stdout, token_counts(raw))

    def test_the_context_bounds_prompt_and_reply(self, generate):
        assert "context" in generate("--raw", "--context", 10, status=1).stderr
        result = generate("--raw", "--context", 14)
        assert "context" in result.stderr
        assert token_counts(result) == (11, 3)

    def test_an_empty_raw_prompt_is_an_error(self, generate):
        assert "empty" in generate("--raw", prompt="", status=1).stderr

    @pytest.fixture
    def endless(self, moerun, model):
        """A reply that has begun, and has no stop token."""
        edit_json(model / "config.json", eos_token_id=None, max_position_embeddings=100_000)
        edit_json(model / "tokenizer_config.json", eos_token=None)
        command = [moerun, "generate", model, *REFERENCE, "-p", "Hi"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            try:
                assert os.read(process.stdout.fileno(), 1)
                yield process
            finally:
                process.kill()

    def test_ctrl_c_ends_the_reply_cleanly(self, endless):
        endless.send_signal(signal.SIGINT)
        rest, errors = endless.communicate(timeout=30)
        assert endless.returncode == 0
        assert rest.endswith(b"\n")
        assert RATES.search(errors.decode())

    def test_a_closed_pipe_ends_the_reply_cleanly(self, endless):
        endless.stdout.close()
        assert endless.wait(timeout=30) == 0
        assert RATES.search(endless.stderr.read().decode())


class TestDamagedModels:
    @pytest.fixture
    def error(self, run, model):
        return lambda: run("generate", model, *REFERENCE, "-p", "Hi", "-n", 2, status=1).stderr

    @pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
    def test_a_missing_file_is_named(self, model, error, name):
        (model / name).unlink()
        assert name in error()

    @pytest.mark.parametrize(
        "name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    )
    def test_a_cut_file_is_named(self, model, error, name):
        os.truncate(model / name, (model / name).stat().st_size // 2)
        assert name in error()

    def test_a_config_that_contradicts_the_weights_names_the_tensor(self, model, error):
        edit_json(model / "config.json", vocab_size=300)
        assert re.search("embed_tokens|lm_head", error())

    def test_a_tokenizer_of_another_model_is_named(self, model, error):
        tokenizer = json.loads((model / "tokenizer.json").read_text())
        tokenizer["model"]["vocab"]["H"] = 300
        (model / "tokenizer.json").write_text(json.dumps(tokenizer))
        assert "tokenizer.json" in error()

    def test_logits_that_are_not_finite_are_never_sampled(self, run, model, error):
        content = bytearray((model / "model.safetensors").read_bytes())
        data = 8 + int.from_bytes(content[:8], "little")
        first, last = json.loads(content[8:data])["model.layers.0.input_layernorm.weight"][
            "data_offsets"
        ]
        content[data + first : data + last] = b"\xff" * (last - first)
        (model / "model.safetensors").write_bytes(content)
        assert "not finite" in error()
        trace = run("trace", model, *REFERENCE, "--ids", CASE / "ids.txt", status=1)
        assert "not finite" in trace.stderr

    def test_a_model_that_does_not_fit_is_refused(self, run):
        config = ROOT / "configs/mixtral-8x7b.json"
        flags = ("--synthetic", config, *CPU, "--streams", 4096, "--depth", 30000)
        message = run("bench", *flags, status=1).stderr
        assert re.search(r"needs [\d.]+ GB.* free\. Try ", message) and "loading" not in message

    @pytest.mark.parametrize(
        ("fields", "flags", "advice"),
        [
            ({"intermediate_size": 1 << 22, "num_local_experts": 1 << 14}, (), "a smaller model"),
            ({}, ("--depth", 1 << 29, "--streams", 1), "a shorter context"),
            ({}, ("--depth", 1 << 28, "--streams", 2), "fewer sequences at once"),
        ],
    )
    def test_the_advice_fits_the_cause(self, run, write, fields, flags, advice):
        config = json.loads((ROOT / "configs/mixtral-8x7b.json").read_text())
        config |= {"intermediate_size": 64, "num_hidden_layers": 8, **fields}
        model = ("--synthetic", write("c.json", json.dumps(config)), *CPU, "--context", 1 << 30)
        assert run("bench", *model, *flags, status=1).stderr.endswith(f" {advice}\n")


class TestTokenize:
    def test_needs_no_weights(self, run, write, model):
        for name in ("model.safetensors", "model.safetensors.index.json", "config.json"):
            (model / name).unlink()
        tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(f"{CASE}/tokenizer.json")
        for text in ("né\r\n<|im_end|> ", ""):
            ids = " ".join(map(str, tokenizer.encode(text, add_special_tokens=False).ids))
            assert run("tokenize", model, "--text", write("text", text)).stdout == ids + "\n"

    def test_renders_a_request_exactly(self, run, write):
        request = write("chat.json", '{"messages": [{"role": "user", "content": "né"}]}')
        prompt = run("tokenize", CASE, "--request", request, "--render").stdout
        assert prompt == "<|im_start|>user\nné<|im_end|>\n<|im_start|>assistant\n"
        ids = run("tokenize", CASE, "--text", write("prompt", prompt)).stdout
        assert run("tokenize", CASE, "--request", request).stdout == ids

    def test_errors_name_their_cause(self, run, write):
        assert "absent.txt" in run("tokenize", CASE, "--text", "absent.txt", status=1).stderr
        assert "c.json" in run("tokenize", CASE, "--request", write("c.json", "{"), status=1).stderr
        request = write("chat.json", '{"messages": [{"role": "user", "content": "x"}]}')
        template = write("t.jinja", "{{ raise_exception('Roles must alternate') }}")
        flags = ("--request", request, "--render", "--chat-template", template)
        assert "Roles must alternate" in run("tokenize", CASE, *flags, status=1).stderr


class TestInspect:
    def test_shows_shapes_formats_memory_and_kernels(self, run):
        flags = ("--synthetic", ROOT / "configs/gpt-oss-120b.json", *CPU, "--context", 4096)
        text = run("inspect", *flags).stdout
        assert re.search(r"gate +128 x 2880 x 2880 +mxfp4", text)
        assert re.search(r"context +4096;", text)
        assert re.search(r"memory +6\d\.\d+ GB", text)
        assert re.search(r"1 token: +fused .*\n.*\n +512 tokens: +grouped ", text)
        text = run("inspect", *flags, "--layers", 2, env={"MOERUN_FUSED_MOE": "0"}).stdout
        assert "layers 0-1: 128 experts" in text
        assert re.search(r"1 token: +gather +MOERUN_FUSED_MOE=0", text)

    @pytest.mark.parametrize(
        ("config", "facts"),
        [
            ("granite-4.0-h-tiny", ["Mamba-2, 48 heads", "no RoPE", "shared expert of width 1024"]),
            ("qwen3.5-35b-a3b", ["gated delta rule", "a gated output", "its gate  1 x 2048"]),
            ("lfm2-8b-a1b", ["short convolution", "normalized sigmoids, chosen with a bias"]),
            ("phi-3.5-moe", ["LayerNorm", "sparsemixer"]),
            ("llama-4-scout-17b-16e", ["chunks of 8192", "a sigmoid on the input"]),
        ],
    )
    def test_shows_what_sets_a_family_apart(self, run, config, facts):
        text = run("inspect", "--synthetic", ROOT / f"configs/{config}.json", *REFERENCE).stdout
        assert [fact for fact in facts if fact not in text] == []

    def test_shows_the_format_after_quantizing(self, run):
        assert "q8" not in run("inspect", FLOAT_CASE, *CPU).stdout
        assert re.search("query .* q8", run("inspect", FLOAT_CASE, *CPU, "--quantize", "q8").stdout)


class TestTrace:
    @pytest.fixture
    def trace(self, run):
        return lambda *flags, **options: run("trace", CASE, *REFERENCE, *flags, **options)

    def test_rows_describe_the_logits(self, trace, tmp_path):
        rows = rows_of(trace("--ids", CASE / "ids.txt", "--logits", "out.npy").stdout)
        ids = [int(word) for word in (CASE / "ids.txt").read_text().split()]
        logits = np.load(tmp_path / "out.npy")
        assert (logits.dtype, logits.shape) == (np.float32, (len(ids), 259))
        assert [row[:3] for row in rows] == [
            ["0", str(position), str(target)] for position, target in enumerate(ids[1:])
        ]
        for row, values in zip(rows, logits[:-1].astype(float), strict=True):
            best = np.argsort(-values, kind="stable")[:8]
            nll = np.log(np.exp(values).sum()) - values[int(row[2])]
            assert float(row[3]) == pytest.approx(nll, abs=1e-5)
            assert row[4] == ",".join(map(str, best))
            assert row[5] == ",".join(f"{value:.6f}" for value in values[best])

    def test_ids_may_be_saved_in_any_usual_way(self, trace, write):
        clean = trace("--ids", write("a", "5 6 7 8\n")).stdout
        assert trace("--ids", write("b", "\ufeff 5\t6\r\n\r\n7  8")).stdout == clean

    def test_a_batch_comes_out_in_file_order(self, trace, write, tmp_path):
        lines = ["a long first line", "b", "two", "the fourth"]
        text = write("text", "\r\n".join(lines) + "\r\n\r\n")
        together = rows_of(trace("--text", text, "--batch", 3, "--logits", "all.npy").stdout)
        rows, logits = [], []
        for chunk, line in enumerate(lines):
            alone = trace("--text", write("line", line), "--logits", "one.npy").stdout
            rows += [[str(chunk), *row[1:]] for row in rows_of(alone)]
            logits.append(np.load(tmp_path / "one.npy"))
        assert together == rows
        assert np.array_equal(np.load(tmp_path / "all.npy"), np.concatenate(logits))

    def test_ids_need_no_tokenizer(self, run, model):
        (model / "tokenizer.json").unlink()
        assert rows_of(run("trace", model, *CPU, "--ids", CASE / "ids.txt").stdout)

    def test_a_synthetic_model_reads_bytes(self, run, write):
        flags = ("--synthetic", FLOAT_CASE / "config.json", "--layers", 1, *REFERENCE)
        rows = rows_of(run("trace", *flags, "--text", write("text", "abc")).stdout)
        assert [row[2] for row in rows] == ["98", "99"]

    @pytest.mark.parametrize("ids", ["", "1 2 x", "1,2", "1 -1", "1 259", "1 99999999999", "1.0"])
    def test_bad_ids_name_the_file_and_keep_earlier_logits(self, trace, write, tmp_path, ids):
        flags = ("--ids", write("mine.txt", ids), "--logits", write("out.npy", "earlier"))
        assert "mine.txt" in trace(*flags, status=1).stderr
        assert (tmp_path / "out.npy").read_text() == "earlier"

    def test_the_context_in_use_chooses_phis_rope_factors(self, run, write):
        flags = ("trace", CASE.with_name("phimoe-mlx"), *CPU, "--ids", write("ids", "7 8 9 " * 20))
        contexts = [(), ("--context", 4096), ("--context", 4097)]
        unset, short, long = (rows_of(run(*flags, *context).stdout) for context in contexts)
        assert unset == short != long

    def test_input_past_the_context_is_an_error(self, trace, write):
        assert len(rows_of(trace("--ids", write("ids", "1 2 3"), "--context", 3).stdout)) == 2
        assert "context" in trace("--ids", "ids", "--context", 2, status=1).stderr
        assert "context" in trace("--ids", write("ids", "1 " * 200_000), status=1).stderr

    @pytest.mark.parametrize("path", ["no/such/out.npy", "/dev/full"])
    def test_logits_that_cannot_be_written_are_an_error(self, trace, path):
        assert path in trace("--ids", CASE / "ids.txt", "--logits", path, status=1).stderr


class TestCompare:
    DECIDED = "0\t0\t7\t1.0\t4,5\t2.300000,0.300000\n"
    CLOSE = "0\t1\t8\t1.0\t4,5\t3.0,2.5\n"

    @pytest.fixture
    def compare(self, run, write):
        def compare(first, second, *flags, status):
            files = write("a.tsv", first), write("b.tsv", second)
            return run("compare", *files, *flags, status=status)

        return compare

    def test_only_a_decided_mismatch_fails(self, compare):
        first = "# model\tx\n" + self.DECIDED + self.CLOSE
        second = self.DECIDED + self.CLOSE.replace("4,5", "5,4")
        result = compare(first.replace("\n", "\r\n"), second, status=0)
        assert "decided: 1\ndecided mismatches: 0\n" in result.stdout
        assert "position 1" in compare(first, second, "--decided", 0.5, status=1).stdout
        assert "mismatches: 1\n" in compare(first, first.replace("4,5", "5,4"), status=1).stdout

    def test_nothing_decided_fails(self, compare):
        assert "decided" in compare(self.CLOSE, self.CLOSE, status=1).stderr

    @pytest.mark.parametrize(
        "second",
        [
            "",
            DECIDED + CLOSE,
            DECIDED[:-12],
            DECIDED.replace("7", "9"),
            DECIDED.replace("2.300000", "nan"),
        ],
    )
    def test_a_damaged_or_unrelated_trace_is_named(self, compare, second):
        assert "b.tsv" in compare(self.DECIDED, second, status=1).stderr

    def test_reads_what_trace_writes(self, run, compare):
        flags = ("trace", CASE, *REFERENCE, "--ids", CASE / "ids.txt")
        first, second = run(*flags).stdout, run(*flags, "--prefill", 9, "--width", 4).stdout
        assert "best tokens: 0\n" in compare(first, second, "--decided", 0.1, status=0).stdout


class TestBench:
    @pytest.fixture
    def bench(self, run):
        def bench(*flags, case=CASE.name):
            lines = run("bench", CASE.with_name(case), *CPU, "--json", *flags).stdout.splitlines()
            return [json.loads(line) for line in lines]

        return bench

    def test_a_prompt_of_several_steps_reports_the_path_of_a_whole_one(self, bench):
        lines = bench("-p", 513, "-n", 0, "--vs", "MOERUN_GROUPED_MOE=0")
        assert [line["moe_path"] for line in lines] == ["grouped", "gather"]

    def test_json_has_a_line_for_each_test_and_arm(self, bench):
        lines = bench("-p", "64,96", "-n", 4, "--vs", "MOERUN_FUSED_MOE=0")
        assert [(x["test"], x["tokens"], x["arm"], x["moe_path"]) for x in lines] == [
            ("prefill", 64, "default", "grouped"),
            ("prefill", 64, "MOERUN_FUSED_MOE=0", "grouped"),
            ("prefill", 96, "default", "grouped"),
            ("prefill", 96, "MOERUN_FUSED_MOE=0", "grouped"),
            ("decode", 4, "default", "fused"),
            ("decode", 4, "MOERUN_FUSED_MOE=0", "gather"),
        ]
        top_k = json.loads((CASE / "config.json").read_text())["num_experts_per_tok"]
        same = {"model": CASE.name, "depth": 0, "streams": 1, "format": "q4"}
        assert lines[-1].items() >= (same | {"experts_per_step": top_k}).items()
        for line in lines:
            assert min(line["tokens_per_s"], line["bytes_per_token"], line["peak_memory_bytes"]) > 0
            assert line["device"] and line["spread"] >= 0 and line["runs"] >= 3
            assert line["gpu_shared"] is False and ("tie" in line) == (line["arm"] != "default")

    def test_arms_that_took_the_same_path_get_a_note(self, run):
        flags = ("-p", 64, "-n", 2, "--vs", "MOERUN_FUSED_MOE=0")
        notes = re.findall(r"note: .* this (\w+) test", run("bench", CASE, *CPU, *flags).stderr)
        assert notes == ["prefill"]

    def test_an_arm_reports_its_own_tier(self, bench):
        assert (
            bench("-p", 8, "-n", 0, "--vs", "MOERUN_KERNEL_TIER=portable")[1]["tier"] == "portable"
        )

    def test_bytes_include_keys_and_values(self, bench):
        config = json.loads((CASE / "config.json").read_text())
        values = (
            config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * config["head_dim"]
        )
        (shallow,), (deep,) = (bench("-p", 0, "-n", 2, "--depth", depth) for depth in (10, 110))
        assert deep["bytes_per_token"] - shallow["bytes_per_token"] == 100 * 2 * values

    def test_bytes_start_again_with_each_chunk(self, bench):
        # Three layers have chunks of 32, and one sees all. A position is two heads of 64.
        flags = ("-p", 0, "-n", 2, "--depth")
        (first,), (third,) = (bench(*flags, depth, case="llama4-mlx") for depth in (10, 74))
        assert third["bytes_per_token"] - first["bytes_per_token"] == 64 * 2 * 2 * 128

    def test_bytes_include_recurrent_state_read_and_written(self, run, write):
        config = json.loads((CASE.with_name("lfm2_moe-mlx") / "config.json").read_text())

        def bytes_with(taps):
            model = ("--synthetic", write("c.json", json.dumps(config | {"conv_L_cache": taps})))
            line = run("bench", *model, *REFERENCE, "-p", 0, "-n", 2, "--json").stdout
            return json.loads(line)["bytes_per_token"]

        floats = config["layer_types"].count("conv") * config["hidden_size"]
        assert bytes_with(4) - bytes_with(3) == 2 * 4 * floats

    def test_streams_get_different_tokens_and_share_weights(self, bench):
        (one,) = bench("-p", 0, "-n", 4)
        (many,) = bench("-p", 0, "-n", 4, "--streams", 8, "--temperature", 0.7, "--top-k", 20)
        assert many["experts_per_step"] > one["experts_per_step"]
        assert many["bytes_per_token"] < one["bytes_per_token"] / 2

    def test_the_table_and_the_context(self, run):
        flags = ("bench", CASE, *REFERENCE, "-p", 16, "-n", 2)
        assert re.fullmatch(
            r"test .*tok/s.*\nprefill +16 .*\ndecode +2 .*\n", run(*flags, "--context", 16).stdout
        )
        assert "context" in run(*flags, "--context", 15, status=1).stderr
