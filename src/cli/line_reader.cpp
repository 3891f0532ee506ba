#include "cli/line_reader.h"

#include <histedit.h>
#include <unistd.h>

#include <cerrno>
#include <clocale>
#include <cstdio>
#include <iostream>
#include <new>
#include <utility>

#include "cli/console.h"
#include "cli/fields.h"

namespace moerun::cli {
namespace {

constexpr int kHistoryLength = 1000;
constexpr wchar_t kCtrlC = 3;

// Once asked, a terminal puts marks around pasted text, whose line breaks then send nothing.
constexpr const char* kMarkPastes = "\x1b[?2004h";
constexpr const char* kStopMarkingPastes = "\x1b[?2004l";
constexpr const char* kPasteStart = "\\e[200~";
constexpr std::wstring_view kPasteEnd = L"\x1b[201~";

const char* prompt(EditLine* /*editor*/) {
  return "> ";
}

unsigned char drop_message(EditLine* editor, int /*key*/) {
  const LineInfoW* line = el_wline(editor);
  el_deletestr(editor, el_cursor(editor, static_cast<int>(line->lastchar - line->cursor)));
  el_winsertstr(editor, L"\n");  // With no text at all, the input would have ended.
  tell("");
  return CC_NEWLINE;
}

unsigned char insert_paste(EditLine* editor, int /*key*/) {
  std::wstring text;
  // The end of a line is CR, LF or both, and libedit has the terminal swap the two.
  wchar_t other_half = 0;
  while (!text.ends_with(kPasteEnd)) {
    wchar_t character = 0;
    if (el_wgetc(editor, &character) != 1) {
      return CC_ERROR;
    }
    if (character == kCtrlC) {
      return drop_message(editor, character);
    }
    if (character == std::exchange(other_half, 0)) {
      continue;
    }
    if (character == L'\r' || character == L'\n') {
      other_half = character == L'\r' ? L'\n' : L'\r';
      character = L'\n';
    }
    text += character;
  }
  text.resize(text.size() - kPasteEnd.size());
  el_winsertstr(editor, text.c_str());
  return CC_REFRESH;
}

unsigned char insert_line_break(EditLine* editor, int /*key*/) {
  el_winsertstr(editor, L"\n");
  return CC_REFRESH;
}

}  // namespace

class LineReader::Editor {
 public:
  Editor() {
    // libedit drops what its locale cannot decode, and many containers set none.
    std::setlocale(LC_CTYPE, "C.UTF-8");
    editor_.reset(el_init("moerun", stdin, stderr, stderr));
    if (!editor_ || !history_) {
      throw std::bad_alloc();
    }
    HistEvent ignored{};
    history(history_.get(), &ignored, H_SETSIZE, kHistoryLength);
    EditLine* editor = editor_.get();
    el_set(editor, EL_HIST, history, history_.get());
    el_set(editor, EL_PROMPT, prompt);
    el_set(editor, EL_EDITOR, "emacs");
    el_set(editor, EL_SIGNAL, 1);  // Restores the terminal at a signal, and ends the read.
    // While a message is typed, Ctrl-C is a key. The editor would miss a signal between two reads.
    el_set(editor, EL_SETTY, "-d", "-intr", "intr=", nullptr);
    el_wset(editor, EL_ADDFN, L"drop", L"Drop the message", drop_message);
    el_wset(editor, EL_ADDFN, L"paste", L"Insert pasted text", insert_paste);
    el_wset(editor, EL_ADDFN, L"line-break", L"Insert a line break", insert_line_break);
    for (const auto& [keys, action] : {std::pair(kPasteStart, "paste"),
                                       {"\\e\\n", "line-break"},
                                       {"\\e\\r", "line-break"},
                                       {"\\e[3~", "ed-delete-next-char"},
                                       {"^C", "drop"},
                                       {"^R", "em-inc-search-prev"},
                                       {"^W", "ed-delete-prev-word"}}) {
      el_set(editor, EL_BIND, keys, action, nullptr);
    }
  }

  std::optional<std::string> read() {
    std::fputs(kMarkPastes, stderr);
    int count = 0;
    const char* line = el_gets(editor_.get(), &count);
    const bool was_interrupted = count < 0 && errno == EINTR;
    std::fputs(kStopMarkingPastes, stderr);
    if (line == nullptr) {
      tell("");
      return was_interrupted ? std::optional<std::string>("") : std::nullopt;
    }
    std::string message(line, count);  // A dropped one has no NUL at its end.
    message.erase(message.find_last_not_of("\r\n") + 1);
    if (!message.empty()) {
      HistEvent ignored{};
      history(history_.get(), &ignored, H_ENTER, message.c_str());
    }
    return message;
  }

 private:
  std::unique_ptr<History, void (*)(History*)> history_{history_init(), history_end};
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor_{nullptr, el_end};
};

LineReader::LineReader() {
  if (isatty(STDIN_FILENO) != 0 && isatty(STDERR_FILENO) != 0) {
    editor_ = std::make_unique<Editor>();
  }
}

LineReader::~LineReader() = default;

std::optional<std::string> LineReader::read() {
  if (editor_) {
    return editor_->read();
  }
  std::string line;
  if (!std::getline(std::cin, line)) {
    return std::nullopt;
  }
  line = plain_text(line + '\n');
  line.pop_back();
  return line;
}

}  // namespace moerun::cli
