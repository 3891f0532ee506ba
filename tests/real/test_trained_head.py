"""A tiny Qwen3.5, trained with its MTP head on a made-up language, keeps its drafts."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

CASE = Path(__file__).parents[1] / "oracle/cases/qwen3_5_moe-hf"
LETTERS = "abcdefghij"
HIDDEN = 64
STEPS = 300
DEPTH = 3  # Of the drafts that the head learns.


def config_of(layer_types):
    return transformers.Qwen3_5TextConfig(
        vocab_size=259,
        hidden_size=HIDDEN,
        intermediate_size=4 * HIDDEN,
        num_hidden_layers=len(layer_types),
        layer_types=layer_types,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        linear_num_key_heads=1,
        linear_num_value_heads=1,
        linear_key_head_dim=128,
        linear_value_head_dim=32,
        tie_word_embeddings=False,
    )


def texts(count, length):
    """Each letter follows from the two before it. No two pairs lead to the same pair."""
    size = len(LETTERS)
    table = torch.rand(size, size, generator=torch.Generator().manual_seed(1)).argsort()
    letters = list(torch.randint(size, (2, count)))
    while len(letters) < length:
        letters.append(table[letters[-1], letters[-2]])
    vocabulary = json.loads((CASE / "tokenizer.json").read_text())["model"]["vocab"]
    return torch.tensor([vocabulary[letter] for letter in LETTERS])[torch.stack(letters, 1)]


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = transformers.Qwen3_5TextModel(config_of(["full_attention"]))
        del self.body.embed_tokens
        norm = type(self.body.norm)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = norm(HIDDEN), norm(HIDDEN)
        self.fc = torch.nn.Linear(2 * HIDDEN, HIDDEN, bias=False)

    def forward(self, embedded, hidden):
        parts = self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)
        x = self.fc(torch.cat(parts, -1))
        return self.body(inputs_embeds=x, use_cache=False).last_hidden_state


@pytest.fixture(scope="module")
def weights():
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForCausalLM(config_of(["linear_attention", "full_attention"]))
    head = Head()
    # With even gains, the head's own norm would hide whether the final one came first.
    signs = torch.randn(HIDDEN).sign()
    model.model.norm.weight.data = signs * torch.exp(torch.randn(HIDDEN)) / 2 - 1
    model.model.norm.weight.requires_grad = False
    optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS)
    for _ in range(STEPS):
        ids = texts(12, 48)
        hidden = model.model(ids, use_cache=False).last_hidden_state
        loss = 0
        for depth in range(DEPTH + 1):
            if depth > 0:
                hidden = head(model.model.embed_tokens(ids[:, depth:]), hidden[:, :-1])
            logits = model.lm_head(hidden[:, 1:-1])
            loss += torch.nn.functional.cross_entropy(logits.mT, ids[:, depth + 2 :])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1)
        optimizer.step()
        schedule.step()
    print(f"the last loss was {loss.item():.3f}")
    own = {"mtp." + name.removeprefix("body."): t for name, t in head.state_dict().items()}
    return model.state_dict() | own


def without_final_gain(weights):
    """The same model and head, but the head reads the stream as it is before the final norm."""
    gain = 1 + weights["model.norm.weight"]
    return weights | {
        "model.norm.weight": torch.zeros(HIDDEN),
        "lm_head.weight": weights["lm_head.weight"] * gain,
        "mtp.norm.weight": (1 + weights["mtp.norm.weight"]) / gain - 1,
    }


def share_kept(moerun, weights, folder):
    config_of(["linear_attention", "full_attention"]).save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")
    for file in CASE.glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)
    kept = drafts = 0
    for prompt in ("ab", "hc", "jf", "ee", "di", "ga"):
        command = [moerun, "generate", folder, "--raw", "-p", prompt, "-n", "44", "--draft"]
        plain, drafted = (
            subprocess.run([*command, mode], capture_output=True, text=True, check=True)
            for mode in ("off", "mtp")
        )
        assert drafted.stdout == plain.stdout
        counts = re.search(r"drafts: (\d+) of (\d+) kept", drafted.stderr)
        kept, drafts = kept + int(counts[1]), drafts + int(counts[2])
    print(f"{folder.name}: {kept} of {drafts} drafts kept")
    return kept / drafts


def test_the_head_reads_the_stream_after_the_final_norm(moerun, weights, tmp_path):
    after = share_kept(moerun, weights, tmp_path / "after")
    before = share_kept(moerun, without_final_gain(weights), tmp_path / "before")
    assert after > 0.8 and before < after - 0.25
