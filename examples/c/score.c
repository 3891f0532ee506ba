/* Prints the log-probability of each token of a text but the first: score MODEL TEXT */
#include <moerun.h>
#include <stdio.h>
#include <stdlib.h>

static void check(moerun_status status) {
  if (status != MOERUN_OK) {
    fprintf(stderr, "%s\n", moerun_last_error());
    exit(1);
  }
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: %s MODEL TEXT\n", argv[0]);
    return 2;
  }
  moerun_model* model;
  check(moerun_load(argv[1], NULL, &model));

  size_t count;
  check(moerun_tokenize(model, argv[2], 1, NULL, 0, &count));
  int32_t* tokens = calloc(count + 1, sizeof *tokens);
  float* logprobs = calloc(count + 1, sizeof *logprobs);
  if (tokens == NULL || logprobs == NULL) {
    abort();
  }
  check(moerun_tokenize(model, argv[2], 1, tokens, count, &count));
  check(moerun_score(model, tokens, count, logprobs, NULL));

  for (size_t i = 1; i < count; ++i) {
    char text[128];
    size_t length;
    check(moerun_detokenize(model, &tokens[i], 1, text, sizeof text, &length));
    printf("%.3f\t%s\n", logprobs[i - 1], text);
  }
  free(logprobs);
  free(tokens);
  moerun_free(model);
  return 0;
}
