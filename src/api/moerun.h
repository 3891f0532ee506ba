/* moerun's C interface: load a language model, and generate or score text with it.
 *
 * - Text is UTF-8 and ends with a NUL. The library keeps no pointer after a call returns.
 * - Any number of threads may use one model at once.
 * - A callback runs on the thread that made the call. It may call the library, but must not free
 *   the model, throw or longjmp.
 * - Later releases add fields to the ends of structs, and values to enumerations. Set the `size`
 *   of an option struct to its sizeof, so that the library knows which fields yours has.
 */
#ifndef MOERUN_H
#define MOERUN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using) */
#pragma GCC visibility push(default)

typedef struct moerun_model moerun_model;

typedef enum moerun_status {
  MOERUN_OK = 0,
  MOERUN_CANCELLED = 1,    /* By moerun_cancel or by a callback. */
  MOERUN_BAD_ARGUMENT = 2, /* An option, a prompt or a token. The model is still usable. */
  MOERUN_FAILED = 3        /* The checkpoint, a download, the memory or the device. */
} moerun_status;

/* The library's release, as "0.1.0". */
const char* moerun_version(void);

/* Why the last call on this thread that did not return MOERUN_OK did not. Never NULL. It is valid
 * until the next such call. */
const char* moerun_last_error(void);

/* Zero or NULL takes the default. */
typedef struct moerun_load_options {
  size_t size;
  const char* device;        /* As the flag --device: "auto", the default, "cpu", "cuda:1", ... */
  const char* quantize;      /* A format for float weights, such as "q4". Default: as stored. */
  const char* chat_template; /* A Jinja file to use in place of the model's. */
  int32_t context;           /* In tokens. Default: the model's own, or the most that fits. */
  int32_t threads;           /* Default: the physical cores. */
  int32_t parallel;          /* Calls that share steps, while further ones wait. Default: 1. */
  int (*is_cancelled)(void* user); /* Asked often while loading. Nonzero cancels the load. */
  void* user;
  int64_t gpu_memory;     /* The most bytes to take of each card. Default: what is free. */
  const char* cache_type; /* Of keys and values: "bf16", the default, or "q8". */
  const char* draft;      /* As the flag --draft: "auto", the default, "off", "ngram" or "mtp". */
} moerun_load_options;

/* Loads a checkpoint folder or a Hugging Face id. `options` may be NULL. On failure `*model` is
 * NULL. A download shows its progress on standard error; nothing else is ever printed. */
moerun_status moerun_load(const char* path_or_id, const moerun_load_options* options,
                          moerun_model** model);

/* No call may be running on the model. NULL is ignored. */
void moerun_free(moerun_model* model);

typedef struct moerun_info {
  const char* name;
  const char* device;     /* For people to read, as "cuda: NVIDIA H100, sm90". */
  const char* why_no_gpu; /* Empty unless "auto" took the CPU. */
  int32_t context;        /* The most tokens in a prompt and its reply. */
  int32_t vocab_size;     /* The length of a row of logits. */
} moerun_info;

/* It lives as long as the model. NULL for NULL. */
const moerun_info* moerun_model_info(const moerun_model* model);

/* Sets `*count` to the number of the text's tokens, and writes the first `capacity` of them.
 * Special tokens in the text are recognised. Nonzero `add_special` adds those that the tokenizer
 * puts around a text, such as a BOS. */
moerun_status moerun_tokenize(const moerun_model* model, const char* text, int add_special,
                              int32_t* tokens, size_t capacity, size_t* count);

/* Sets `*length` to the bytes of the tokens' text, and writes as snprintf does: `capacity` bytes
 * at most, of which the last is a NUL. Tokens may split a character, so it need not be UTF-8. */
moerun_status moerun_detokenize(const moerun_model* model, const int32_t* tokens, size_t count,
                                char* text, size_t capacity, size_t* length);

#define MOERUN_RANDOM_SEED UINT64_MAX

/* Set `size`, call moerun_default_options, and then change what you like. The fields mean what the
 * flags of `moerun generate` do. */
typedef struct moerun_generate_options {
  size_t size;
  int32_t max_tokens; /* INT32_MAX by default: until the reply stops or fills the context. */
  int32_t top_k;
  float temperature;
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  uint64_t seed;            /* By default MOERUN_RANDOM_SEED, which draws one for each call. */
  const char* const* stops; /* NULL, or stop strings and then a NULL. */
  const char* schema;       /* NULL, or a JSON schema that the answer is held to. */
} moerun_generate_options;

/* Fills in all but `size`, from the checkpoint's generation_config.json. */
moerun_status moerun_default_options(const moerun_model* model, moerun_generate_options* options);

typedef enum moerun_prompt_kind {
  MOERUN_PROMPT_MESSAGE = 0, /* One message of the user's, which the chat template wraps. */
  MOERUN_PROMPT_CHAT = 1,    /* An OpenAI chat request in JSON, of which `messages`, `tools`,
                                `tool_choice`, `response_format`, `reasoning_effort` and
                                `chat_template_kwargs` count. */
  MOERUN_PROMPT_RAW = 2      /* A text to continue, with no template. */
} moerun_prompt_kind;

typedef enum moerun_event_kind {
  MOERUN_EVENT_CONTENT = 0,   /* A piece of the answer. */
  MOERUN_EVENT_REASONING = 1, /* A piece of the reasoning. */
  MOERUN_EVENT_TOOL_CALL = 2, /* A whole call. Its text is the arguments, as a JSON object. */
  MOERUN_EVENT_END = 3        /* The last event of a reply that was not cancelled. */
} moerun_event_kind;

typedef enum moerun_finish {
  MOERUN_FINISH_NONE = 0, /* In every event but the end. */
  MOERUN_FINISH_STOP = 1, /* A stop token or a stop string. */
  MOERUN_FINISH_MAX_TOKENS = 2,
  MOERUN_FINISH_CONTEXT = 3
} moerun_finish;

/* It is valid until the callback returns. Ignore a kind that you do not know. */
typedef struct moerun_event {
  moerun_event_kind kind;
  moerun_finish finish;
  const char* text; /* Whole characters; empty at the end. */
  size_t length;    /* Of `text`, which may hold a NUL, in bytes. */
  const char* tool; /* The name in a tool call; otherwise empty. */
  int32_t prompt_tokens;
  int32_t cached_tokens; /* Of the prompt: those that an earlier call had computed. */
  int32_t reply_tokens;  /* So far. */
  int32_t draft_tokens;  /* That steps have checked so far. */
  int32_t kept_draft_tokens;
} moerun_event;

/* Returns 0 to go on, and anything else to cancel the call. */
typedef int (*moerun_callback)(const moerun_event* event, void* user);

/* Gives the callback one reply, as it comes. `options` may be NULL. */
moerun_status moerun_generate(moerun_model* model, moerun_prompt_kind kind, const char* prompt,
                              const moerun_generate_options* options, moerun_callback callback,
                              void* user);

/* Runs known tokens through the model. Either output may be NULL.
 *
 *   logprobs  [count - 1]          The natural log of the probability of each token but the first.
 *   logits    [count, vocab_size]  Row i predicts the token after token i.
 */
moerun_status moerun_score(moerun_model* model, const int32_t* tokens, size_t count,
                           float* logprobs, float* logits);

/* Makes every moerun_generate and moerun_score that has begun on the model return
 * MOERUN_CANCELLED after the current step. It does not wait, and later calls are not affected. A
 * signal handler may call it. NULL is ignored. */
void moerun_cancel(moerun_model* model);

#pragma GCC visibility pop
/* NOLINTEND(modernize-use-using) */

#ifdef __cplusplus
}
#endif

#endif /* MOERUN_H */
