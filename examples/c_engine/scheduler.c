#include "scheduler.h"

#include <stdbool.h>
#include <string.h>

static int lesser(int a, int b) { return a < b ? a : b; }

static int total_tokens(const Request* request) {
  return request->prompt_tokens + request->answer_tokens;
}

static bool is_finished(const Request* request) {
  return request->cached_tokens == total_tokens(request);
}

/* A request takes all its pages when it starts, so that none can run out midway. */
static bool take_pages(Scheduler* scheduler, Request* request) {
  const int needed = (total_tokens(request) + PAGE_SIZE - 1) / PAGE_SIZE;
  if (needed - request->page_count > scheduler->free_count) return false;
  while (request->page_count < needed) {
    request->pages[request->page_count++] = scheduler->free_pages[--scheduler->free_count];
  }
  return true;
}

static void return_pages(Scheduler* scheduler, Request* request) {
  for (int page = 0; page < request->page_count; ++page) {
    scheduler->free_pages[scheduler->free_count++] = request->pages[page];
  }
  request->page_count = 0;
}

static void add_token(Batch* batch, int row, Token token, const Request* request) {
  project(token, QUERY, batch->q[row]);
  project(token, KEY, batch->k[row]);
  project(token, VALUE, batch->v[row]);
  batch->positions[row] = token.position;
  memcpy(batch->token_pages[row], request->pages, sizeof request->pages);
}

Scheduler scheduler_for(Request* requests, int count) {
  Scheduler scheduler = {.requests = requests, .request_count = count};
  for (int page = 0; page < POOL_PAGES; ++page) {
    if (page != SCRATCH_PAGE) scheduler.free_pages[scheduler.free_count++] = page;
  }
  return scheduler;
}

int schedule(Scheduler* scheduler, Batch* batch, Token tokens[MAX_TOKENS]) {
  int rows = 0, sequences = 0;
  memset(batch, 0, sizeof *batch);
  for (int id = 0; id < scheduler->request_count; ++id) {
    if (is_finished(&scheduler->requests[id])) return_pages(scheduler, &scheduler->requests[id]);
  }
  for (int id = 0; id < scheduler->request_count; ++id) {
    Request* const request = &scheduler->requests[id];
    if (is_finished(request)) continue;
    if (rows == MAX_TOKENS || sequences == MAX_SEQUENCES || !take_pages(scheduler, request)) break;

    /* As much of the prompt as fits, or else one token of the answer. */
    const int prompt_left = request->prompt_tokens - request->cached_tokens;
    const int end = rows + (prompt_left > 0 ? lesser(prompt_left, MAX_TOKENS - rows) : 1);
    for (; rows < end; ++rows) {
      tokens[rows] = (Token){id, request->cached_tokens++};
      add_token(batch, rows, tokens[rows], request);
    }
    batch->lengths[sequences] = request->cached_tokens;
    memcpy(batch->pages[sequences], request->pages, sizeof request->pages);
    batch->first_token[++sequences] = rows;
  }
  while (sequences < MAX_SEQUENCES) batch->first_token[++sequences] = rows; /* empty sequences */
  return rows;
}
