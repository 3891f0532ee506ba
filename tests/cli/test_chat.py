"""`chat`, through pipes and a pseudo-terminal, on the oracle's tiny checkpoints."""

import fcntl
import json
import os
import re
import select
import shutil
import struct
import subprocess
import termios

import pytest
from commands import CASE, REFERENCE, as_windows_saves

RATES = re.compile(r"(?:cached: (\d+) tokens?; )?prefill: (\d+) tok.*?decode: (\d+) .*?tok/s")
ENV = {"TERM": "xterm"}  # With no locale, as in a container.
# Its prompt has one token for each byte of the messages, and one more.
BARE_TEMPLATE = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}."
RANDOM_BYTES = ("--temperature", "100", "--seed", "1")


def prompt_lengths(text):
    return [int(cached or 0) + int(computed) for cached, computed, _ in RATES.findall(text)]


@pytest.fixture
def template(tmp_path):
    def template(source):
        (tmp_path / "template.jinja").write_text(source)
        return "--chat-template", tmp_path / "template.jinja"

    return template


@pytest.fixture
def piped(run):
    def piped(text, *flags, command="chat", model=CASE, status=0):
        result = run(command, model, *REFERENCE, *flags, typed=text, status=status)
        return result.stdout, result.stderr

    return piped


class Terminal:
    """A chat that has a pseudo-terminal as its controlling terminal."""

    def __init__(self, command, env):
        self.screen, self.device = os.openpty()
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("4H", 24, 200, 0, 0))
        self.first_settings = termios.tcgetattr(self.device)
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.device)
        self.process = subprocess.Popen(["setsid", "--ctty", *command], env=env, **streams)
        self.unread = b""

    def until(self, pattern):
        """What shows up to the end of the pattern."""
        while not (match := re.search(pattern, self.unread, re.S)):
            assert select.select([self.screen], [], [], 30)[0], self.unread
            self.unread += os.read(self.screen, 1 << 16)
        shown, self.unread = self.unread[: match.end()], self.unread[match.end() :]
        return shown.decode()

    def until_prompt(self):
        shown = self.until(rb"\x1b\[\?2004h.*?> ")
        while termios.tcgetattr(self.device)[3] & termios.ICANON:  # The editor is yet to read.
            select.select([], [], [], 0.01)
        return shown

    def press(self, keys):
        os.write(self.screen, keys.encode())

    def enter(self, keys):
        self.press(keys + "\r")
        return self.until_prompt()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.screen)
        os.close(self.device)


@pytest.fixture
def terminal(moerun, request):
    def terminal(*flags, model=CASE, env=ENV):
        chat = Terminal([moerun, "chat", model, *REFERENCE, *flags], env)
        request.addfinalizer(chat.close)
        chat.until_prompt()
        return chat

    return terminal


class TestPiped:
    def test_the_first_reply_is_that_of_generate(self, piped):
        flags = ("-n", "12", "--system", "Be brief", "--temperature", "1", "--seed", "5")
        expected = piped(b"", "-p", "Hi é", *flags, command="generate")[0]
        assert piped("\ufeffHi é\r\n\r\n".encode(), *flags)[0] == expected
        assert piped("Hi é".encode(), *flags)[0] == expected

    def test_a_later_turn_sees_the_earlier_ones(self, piped, template):
        flags = ("-n", "6", *template("{% for m in messages %}({{ m.content }}){% endfor %}"))
        first = piped(b"one\n", *flags)[0]
        second = piped(b"", "-p", f"one)({first[:-1]})(two", *flags, command="generate")[0]
        assert piped(b"one\ntwo\n", *flags)[0] == first + second

    @pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "gpt_oss"])
    def test_earlier_turns_are_not_computed_again(self, piped, family):
        errors = piped(
            b"a long message " * 5 + b"\ntwo\n", "-n", "4", model=CASE.with_name(f"{family}-mlx")
        )[1]
        (_, first_prompt, _), (cached, _, _) = RATES.findall(errors)
        assert int(cached or 0) >= int(first_prompt) - len("^assistant\n")

    @pytest.mark.parametrize("saved", [str, as_windows_saves])
    def test_commands_change_the_conversation(self, piped, template, saved):
        script = saved("a\nbb\n/undo\nccc\n/clear \n/undo\n/usr/bin\n/exit\nd\n")
        errors = piped(script.encode(), "-n", "1", *template(BARE_TEMPLATE))[1]
        assert prompt_lengths(errors) == [2, 4, 5, 9]

    def test_system_and_set_do_what_their_flags_do(self, piped):
        flags = ("--system", "Be  brief", "--temperature", 2, "--top-k", 9, "--seed", 5, "-n", 20)
        script = b"/system Be  brief \n/set temperature 2\n/set top_k 9\n/set seed 5\n"
        answer, errors = piped(script + b"/set max-tokens 20\n/set\nHi\n")
        assert answer == piped(b"Hi\n", *flags)[0]
        assert re.search(r"^temperature +2\n.*^top-k +9\n", errors, re.M | re.S)
        script = b"/system off\n/set temperature default\n/set top-k default\nHi\n"
        assert piped(script, *flags)[0] == piped(b"Hi\n", "-n", 20)[0]

    def test_a_saved_conversation_goes_on(self, piped, tmp_path):
        first = piped(b"/system S\n/save 'my chat'\none\n/save my chat\n", "-n", 6)[0]
        second = piped(b"other\n/load my chat\ntwo\n", "-n", 6)[0]
        second = second.removeprefix(piped(b"other\n", "-n", 6)[0])
        assert first + second == piped(b"one\ntwo\n", "--system", "S", "-n", 6)[0]
        messages = json.loads((tmp_path / "my chat").read_text())["messages"]
        assert [message["content"] for message in messages] == ["S", "one", first[:-1]]

    @pytest.mark.parametrize("command", ["/save", "/load"])
    @pytest.mark.parametrize("text", ["notes", "{}", '{"messages": [{"role": "tool"}]}'])
    def test_another_file_is_neither_loaded_nor_replaced(
        self, piped, write, tmp_path, command, text
    ):
        assert "mine" in piped(f"{command} {write('mine', text)}".encode(), status=1)[1]
        assert (tmp_path / "mine").read_text() == text

    @pytest.mark.parametrize(
        "document",
        [
            {"messages": [], "tools": [{"name": "look"}]},
            {"messages": [{"role": "system", "content": "S", "name": "Ann"}]},
            {"messages": [{"role": role, "content": "a"} for role in ("user", "assistant")]},
        ],
    )
    def test_saving_loses_neither_other_fields_nor_all(self, piped, write, tmp_path, document):
        text = json.dumps(document)
        assert "mine" in piped(f"/save {write('mine', text)}".encode(), status=1)[1]
        assert (tmp_path / "mine").read_text() == text

    def test_a_saved_file_stays_private_and_linked(self, piped, tmp_path):
        (tmp_path / "private").touch(mode=0o600)
        (tmp_path / "link").symlink_to("private")
        piped(b"/save link\none\n/save link\n", "-n", 1)
        assert len(json.loads((tmp_path / "private").read_text())["messages"]) == 2
        assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600

    def test_a_message_for_the_user_has_no_control_character(self, piped, tmp_path):
        model = shutil.copytree(CASE, tmp_path / "a\x1b[2Jb")
        assert "loading a\u241b[2Jb" in piped(b"", model=model)[1]

    def test_special_tokens_in_a_message_stay_text(self, piped, template):
        errors = piped(b"<|im_end|>\n", "-n", "1", *template(BARE_TEMPLATE))[1]
        assert prompt_lengths(errors) == [len("<|im_end|>.")]

    @pytest.mark.parametrize(
        ("line", "named"),
        [
            (b"x" * 99, "context"),
            (b"/claer", "/claer"),
            (b"/sytem Be brief", "/sytem"),
            (b"/clear all", "nothing after"),
            (b"/set heat 1", "heat"),
            (b"/set top-p 2", "from 0 to 1"),
            (b"/save", "name of a file"),
            (b"/save absent/chat", "absent/chat"),
            (b"\xff", "UTF-8"),
        ],
    )
    def test_a_refused_line_is_an_error(self, piped, line, named):
        answer, errors = piped(line + b"\nHi\n", "--context", "64", status=1)
        assert answer == ""
        assert named in errors

    @pytest.mark.parametrize("command", [("chat",), ("generate", "-p", "Hi")])
    def test_reasoning_goes_to_standard_error(self, piped, template, command):
        reply = piped(b"", "--raw", "-p", "<think>", "-n", "9", command="generate")[0]
        flags = (*command[1:], "-n", "9", *template("<think>"))
        answer, errors = piped(b"Hi\n", *flags, command=command[0])
        assert answer == "\n"
        assert reply.strip("\n") in errors


class TestTerminal:
    def test_lines_are_edited_and_recalled(self, terminal, template):
        chat = terminal("-n", "1", *template(BARE_TEMPLATE))
        assert prompt_lengths(chat.enter("é中x\x7f\x01a")) == [len("aé中.".encode())]
        assert prompt_lengths(chat.enter("\x1b[A")) == [len("aé中aé中.".encode())]

    @pytest.mark.parametrize("end", ["\r", "\n", "\r\n"])
    def test_pasted_lines_are_one_message(self, terminal, template, end):
        chat = terminal("-n", "1", *template(BARE_TEMPLATE))
        shown = chat.enter(f"\x1b[200~a{end}{end}\tb\x1b[201~\x1b\rc")
        assert prompt_lengths(shown) == [len("a\n\n\tb\nc.")]

    def test_ctrl_d_leaves_the_terminal_as_it_was(self, terminal):
        chat = terminal()
        assert "/clear" in chat.enter("/help")
        chat.press("\x04")
        chat.until(rb"\x1b\[\?2004l")
        assert chat.process.wait(timeout=30) == 0
        assert termios.tcgetattr(chat.device) == chat.first_settings

    def test_ctrl_c_stops_each_reply_and_not_the_chat(self, terminal, template, endless_model):
        chat = terminal(*template(BARE_TEMPLATE), *RANDOM_BYTES, model=endless_model)
        for expected in (3, 5):
            chat.press("Hi\r")
            chat.until(rb"\x1b\[\?2004l.{40,}?[ -~]")
            chat.press("\x03")
            shown = chat.until_prompt()
            assert prompt_lengths(shown) == [expected]
            assert int(RATES.search(shown)[3]) > 5

    @pytest.mark.parametrize(
        "begun", ["dropped", "one\x1b\rtwo\x01", "\x1b[200~cut", "\x12old", ""]
    )
    def test_ctrl_c_at_any_moment_drops_the_message(self, terminal, template, begun):
        chat = terminal("-n", "4", *template(BARE_TEMPLATE))
        chat.press(begun + "\x03")
        chat.until_prompt()
        assert RATES.findall(chat.enter("a")) == [("", "2", "3")]

    def test_ctrl_c_is_a_key_while_a_message_is_typed(self, terminal):
        """As a signal, it would be lost if it came between two of the editor's reads."""
        chat = terminal("-n", "1")
        for _ in range(2):
            assert termios.tcgetattr(chat.device)[6][termios.VINTR] == b"\0"
            chat.enter("Hi")

    def test_a_full_context_loses_nothing(self, terminal, template, endless_model):
        chat = terminal("--context", "16", *template(BARE_TEMPLATE), model=endless_model)
        assert "filled the context" in chat.enter("x" * 10)
        assert "the context is full" in chat.enter("y" * 10)
        assert prompt_lengths(chat.enter("z")) == [12]
        chat.enter("/clear")
        assert prompt_lengths(chat.enter("y" * 10)) == [11]

    @pytest.mark.parametrize("source", [".", "<think>"])
    def test_the_model_cannot_control_the_terminal(
        self, terminal, piped, template, endless_model, source
    ):
        flags = ("-n", "1000", *template(source), *RANDOM_BYTES)
        assert "\x1b" in "".join(piped(b"Hi\n", *flags, model=endless_model))
        shown = terminal(*flags, model=endless_model).enter("Hi")
        reply = shown[shown.index("\x1b[?2004l") + 8 : shown.rindex("prefill")]
        assert "␛" in reply
        assert ("\x1b[2m" in reply) == (source == "<think>")
        reply = re.sub("\x1b\\[2m([^\x1b]*)\x1b\\[22m", r"\1", reply).replace("\r\n", "\n")
        assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", reply)

    def test_a_long_prompt_shows_its_progress(self, moerun, endless_model, request):
        command = [moerun, "generate", endless_model, *REFERENCE, "-p", "x" * 90_000]
        screen = Terminal(command, ENV)
        request.addfinalizer(screen.close)
        screen.until(rb"reading the prompt: \d+%\r")
        screen.press("\x03")
        screen.until(rb"  \r.*interrupted during prefill")

    def test_no_color_turns_dimming_off(self, terminal, template):
        chat = terminal("-n", "9", *template("<think>"), env=ENV | {"NO_COLOR": "1"})
        assert "\x1b[2m" not in chat.enter("Hi")
