/* Streams the answer to one message, until it ends or Ctrl-C: generate MODEL MESSAGE */
#include <moerun.h>
#include <signal.h>
#include <stdio.h>

static moerun_model* model;

static void on_interrupt(int signal_number) {
  (void)signal_number;
  moerun_cancel(model);
}

static int show(const moerun_event* event, void* user) {
  (void)user;
  if (event->kind == MOERUN_EVENT_CONTENT) {
    fwrite(event->text, 1, event->length, stdout);
  } else if (event->kind == MOERUN_EVENT_REASONING) {
    fwrite(event->text, 1, event->length, stderr);
  } else if (event->kind == MOERUN_EVENT_END) {
    putchar('\n');
  }
  return fflush(stdout);
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: %s MODEL MESSAGE\n", argv[0]);
    return 2;
  }
  const moerun_load_options load = {.size = sizeof load, .context = 2048};
  moerun_generate_options options = {.size = sizeof options};
  moerun_status status = moerun_load(argv[1], &load, &model);
  if (status == MOERUN_OK) {
    status = moerun_default_options(model, &options);
  }
  if (status == MOERUN_OK) {
    options.max_tokens = 256;
    signal(SIGINT, on_interrupt);
    status = moerun_generate(model, MOERUN_PROMPT_MESSAGE, argv[2], &options, show, NULL);
    signal(SIGINT, SIG_DFL);
  }
  if (status != MOERUN_OK) {
    fprintf(stderr, "%s\n", moerun_last_error());
  }
  moerun_free(model);
  return status != MOERUN_OK;
}
