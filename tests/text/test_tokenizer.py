"""`moerun tokenize` gives the same ids as Python's `tokenizers`."""

import json
import lzma
import random
import subprocess
import unicodedata
from pathlib import Path

import pytest
from tokenizers import Tokenizer

ROOT = Path(__file__).resolve().parents[2]

PROSE = """The ferry left at 6:45, and they'd missed it. "It's fine," she said; "WE'LL WALK."
I'M sure you're right, but O'Brien'S map (1987, 2nd ed.) puts the bridge 12,345.678 m away...

\tSee https://example.org/a/b?c=1&d=%20#e, or write to no-reply@example.org.  Thanks!
"""
SCRIPTS = [
    "Größenänderung für Ærø: déjà vu, ǅungla, İstanbul, it'ſ",
    "Съешь ещё этих булок. Καλημέρα κόσμε. Բարեւ. გამარჯობა",
    "今天天气很好，我们去公园吧。東京でラーメンを食べた。ﾊﾝｶｸ 𠮷野家",
    "안녕하세요 세계 \u1112\u1161\u11ab \uac00\u11a7 \u1100\u1161\u11a7\u11a8",
    "مَرْحَبًا بالعالم ١٢٣٤٥ שָׁלוֹם עוֹלָם",
    "नमस्ते दुनिया क़िला १२३४ வணக்கம் สวัสดีชาวโลก བོད་སྐད ሰላም",
    "Tiếng Việt có dấu: ệ, ữ; Å Ω ﬁ ½ Ⅷ ² ① ▁ ▁▁word Ġ Ċ <0x41>",
    "👩‍👩‍👧‍👦 👍🏽 🇯🇵 ❤️ 1️⃣ 🫠",
]
SPACES = (
    "\t\n\v\f\r\x1c\x1f \x85\xa0\u1680\u180e\u2000\u2007\u200b\u2028\u2029\u202f\u2060\u3000\ufeff"
)
RUNS = [" ", "\n", "a", "A", "7", "!", "中", "\u0301", " \t\n\xa0", "aA", "e\u0301\u0323"]

# Python's normalizer knows Unicode 9 and PCRE2 Unicode 14. Every version agrees about these.
OLD_CHARACTERS = [
    chr(code)
    for code in range(0x30000)
    if unicodedata.ucd_3_2_0.category(chr(code)) not in ("Cn", "Cs")
]


def random_text(seed, alphabet, length):
    return "".join(random.Random(seed).choices(alphabet, k=length))


def ordinary_text(added):
    code = (ROOT / "src/text/bpe/merger.cpp").read_text() + Path(__file__).read_text()
    scripts = "\n".join(SCRIPTS)
    parts = ["\ufeff" + PROSE, PROSE.replace("\n", "\r\n"), code, "a\0b\0\0 \x04\x7f", scripts]
    parts += [unicodedata.normalize("NFD", scripts), scripts.upper()]
    parts += [f"a{c}b {c}c{c} {c}{c}d!{c}!{c}\n{c}1{c}" for c in SPACES]
    parts += [f"a{token}b {token} {token}{token}\n{token[:-1]}" for token in added]
    return "".join(parts)


def shuffled_text(added):
    tricky = [*SPACES, *"".join(SCRIPTS), *"aAzZ019/.'" * 20, *" " * 60, "'s", "'LL", *added[:9]]
    marks = [c for c in OLD_CHARACTERS if unicodedata.combining(c)]
    return (
        random_text(1, tricky, 40_000)
        + random_text(2, OLD_CHARACTERS, 20_000)
        + random_text(3, marks + [*"aeouAEαωяカ \u1100\u1161\u11a8"] * 20, 10_000)
    )


TEXTS = {
    "empty": lambda added: "",
    "ordinary": ordinary_text,
    "special first": lambda added: f"{added[0]} a b {added[1]}",
    "shuffled": shuffled_text,
    "long runs": lambda added: "x.".join(run * (100_000 // len(run)) for run in RUNS),
}


def tokenize(moerun, folder, data):
    file = folder / "text.txt"
    file.write_bytes(data)
    return subprocess.run([moerun, "tokenize", folder, "--text", file], capture_output=True)


def assert_same_ids(moerun, folder, reference, text):
    result = tokenize(moerun, folder, text.encode())
    assert result.returncode == 0, result.stderr
    expected = reference.encode_batch_fast([text], add_special_tokens=False)[0].ids
    found = [int(word) for word in result.stdout.split()]
    for at in range(0, max(len(found), len(expected)), 20):  # So that a failure is readable.
        window = slice(at, at + 20)
        assert found[window] == expected[window], repr(reference.decode(expected[window]))


@pytest.fixture(scope="module", params=["gptoss", "llama2", "llama3_1", "qwen3"])
def real(request, test_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    packed = test_data / "tokenizers" / f"{request.param}.tokenizer.json.xz"
    (folder / "tokenizer.json").write_bytes(lzma.decompress(packed.read_bytes()))
    return folder, Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("kind", TEXTS)
def test_real_tokenizer(moerun, real, kind):
    folder, reference = real
    added = [token.content for _, token in sorted(reference.get_added_tokens_decoder().items())]
    assert_same_ids(moerun, folder, reference, TEXTS[kind](added))


def split(pattern, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}


def metaspace(scheme, splits):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits}


def byte_level(prefix, regex):
    flags = {"add_prefix_space": prefix, "use_regex": regex, "trim_offsets": True}
    return {"type": "ByteLevel", **flags}


def digits(individual):
    return {"type": "Digits", "individual_digits": individual}


def replace(pattern, content):
    return {"type": "Replace", "pattern": pattern, "content": content}


BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PRE_TOKENIZERS = [
    *(
        split(pattern, behavior, invert)
        for pattern in ({"String": "."}, {"Regex": r"[a\d]*"})
        for behavior in BEHAVIORS
        for invert in (False, True)
    ),
    *(split({"Regex": regex}) for regex in (QWEN3_5_WORDS, r"^.|\s+$", r"(?<=a)b|[\[\]\-.]++")),
    *(metaspace(scheme, on) for scheme in ("always", "first", "never") for on in (False, True)),
    {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True},
    *(byte_level(prefix, regex) for prefix in (False, True) for regex in (False, True)),
    *(
        {"type": "Sequence", "pretokenizers": [digits(individual), last]}
        for individual in (False, True)
        for last in (byte_level(True, True), metaspace("first", False))
    ),
]
NORMALIZERS = [
    *({"type": form} for form in ("NFC", "NFD", "NFKC", "NFKD")),
    replace({"Regex": " {2,}"}, " "),
    replace({"Regex": "a*"}, "b"),
    {
        "type": "Sequence",
        "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace({"String": " "}, "▁")],
    },
]
MODELS = [
    {"ignore_merges": True},
    {"unk_token": None, "byte_fallback": False},
    {"byte_fallback": False, "fuse_unk": False},
    {"byte_fallback": False, "fuse_unk": True},
]
SETTINGS = [
    *({"pre_tokenizer": step} for step in PRE_TOKENIZERS),
    *({"normalizer": step} for step in NORMALIZERS),
    *({"pre_tokenizer": split({"String": " "}), "model": model} for model in MODELS),
]
ADDED = {
    "<s>": {},
    "<s>a": {},
    "<l>": {"lstrip": True},
    "<r>": {"rstrip": True},
    "bab": {"single_word": True},
    "é b": {"normalized": True},
    "<n>": {"normalized": True, "lstrip": True, "rstrip": True},
}


def small_tokenizer(settings):
    """Any two of its common characters merge, so that a misplaced split changes the ids."""
    common = "ab12. \n▁Ġé"
    merges = [(left, right) for left in common for right in common]
    merges += [(left + right, "a") for left, right in merges]
    random.Random(4).shuffle(merges)
    tokens = ["<unk>", *common, *map("".join, merges), "abb"]
    tokens += [f"<0x{byte:02X}>" for byte in range(0xF0)]  # Emoji have no fallback.
    vocab = {token: index for index, token in enumerate(tokens)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    added = [
        {"id": index, "content": content, **flags, **changed}
        for index, (content, changed) in enumerate(ADDED.items(), len(vocab))
    ]
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": "<unk>"}
    model |= {"byte_fallback": True, **settings.get("model", {})}
    return json.dumps({**settings, "added_tokens": added, "model": model})


@pytest.mark.parametrize("settings", SETTINGS, ids=json.dumps)
def test_setting(moerun, tmp_path, settings):
    description = small_tokenizer(settings)
    (tmp_path / "tokenizer.json").write_text(description)
    alphabet = [*"aabb12..   \n▁é" * 4, *"_-]²ﬁ中😀\u0301\u0323\xa0\u180e\r", "'S", *ADDED]
    text = "a" + random_text(5, alphabet, 8000)
    assert_same_ids(moerun, tmp_path, Tokenizer.from_str(description), text)


def test_invalid_utf8_is_refused(moerun, tmp_path):
    (tmp_path / "tokenizer.json").write_text(small_tokenizer({}))
    result = tokenize(moerun, tmp_path, "café au lait".encode("latin-1"))
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"not valid UTF-8: byte 0xE9 at offset 3" in result.stderr


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("tokenizer.json", small_tokenizer({})[:5000], "download it again"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
        ("tokenizer.model", "\n\x0e\n\x05<unk>", "save_pretrained"),
    ],
    ids=["cut", "Git LFS pointer", "SentencePiece alone"],
)
def test_an_unusable_file_is_named_with_what_to_do(moerun, tmp_path, name, content, advice):
    (tmp_path / name).write_text(content)
    result = tokenize(moerun, tmp_path, b"a")
    assert (result.returncode, result.stdout) == (1, b"")
    assert str(tmp_path / "tokenizer.json") in result.stderr.decode()
    assert advice in result.stderr.decode()
