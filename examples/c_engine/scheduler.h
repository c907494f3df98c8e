/* Continuous batching: which tokens each step holds, and which pages each request owns. */
#ifndef SCHEDULER_H
#define SCHEDULER_H

#include "attention.h"

typedef struct {
  int prompt_tokens;
  int answer_tokens; /* with the prompt's, at most CONTEXT */
  int cached_tokens;
  int page_count;
  int32_t pages[MAX_PAGES];
} Request;

typedef struct {
  Request* requests;
  int request_count;
  int32_t free_pages[POOL_PAGES];
  int free_count;
} Scheduler;

Scheduler scheduler_for(Request* requests, int count);

/* Fills the next batch and says which tokens it holds. Returns their count; 0 when all is done. */
int schedule(Scheduler* scheduler, Batch* batch, Token tokens[MAX_TOKENS]);

#endif
