/* One attention layer with a paged KV cache, as a CUDA graph that serves every batch. */
#ifndef ATTENTION_H
#define ATTENTION_H

#include "model.h"

/* The bounds that the graph is captured with. */
enum { MAX_SEQUENCES = 4, MAX_TOKENS = 64 };
enum { PAGE_SIZE = 16, POOL_PAGES = 16, MAX_PAGES = CONTEXT / PAGE_SIZE };

/* Tokens that only pad a batch are appended to this page, so no request may own it. */
enum { SCRATCH_PAGE = 0 };

/* All that changes from step to step. A zeroed batch is an empty one. */
typedef struct {
  /* By token: the new tokens of all sequences, packed. */
  bf16 q[MAX_TOKENS][HEADS][HEAD_DIM];
  bf16 k[MAX_TOKENS][KV_HEADS][HEAD_DIM];
  bf16 v[MAX_TOKENS][KV_HEADS][HEAD_DIM];
  int32_t positions[MAX_TOKENS];
  int32_t token_pages[MAX_TOKENS][MAX_PAGES];
  /* By sequence. */
  int32_t first_token[MAX_SEQUENCES + 1];
  int32_t lengths[MAX_SEQUENCES]; /* with the new tokens */
  int32_t pages[MAX_SEQUENCES][MAX_PAGES];
} Batch;

typedef bf16 Output[MAX_TOKENS][HEADS][HEAD_DIM];

typedef struct Attention Attention;

/* On any error these print the reason and end the process. */
Attention* attention_create(void);
void attention_run(Attention* layer, const Batch* batch, Output out);
void attention_destroy(Attention* layer);

#endif
