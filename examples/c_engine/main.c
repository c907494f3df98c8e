/* A small serving engine on libflashattn_ext, with no torch or Python in the process.
 *
 * Requests share a pool of pages. Each step mixes pieces of prompts with decoded tokens, and
 * replays the same CUDA graph. Every result is checked, and the exit status says whether all were
 * right.
 *
 *   attention.c   the calls of the library, and the graph
 *   scheduler.c   the batches, and the free list of pages
 *   model.c       made-up inputs, and attention in double precision
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "scheduler.h"

/* Results lie between -1 and 1, where neighbouring bf16 values are up to 0.004 apart. */
static const double kTolerance = 0.01;

/* Together they need more pages than the pool has, so the later ones reuse pages. */
static Request requests[] = {
    {.prompt_tokens = 70, .answer_tokens = 4}, {.prompt_tokens = 5, .answer_tokens = 9},
    {.prompt_tokens = 30, .answer_tokens = 3}, {.prompt_tokens = 15, .answer_tokens = 6},
    {.prompt_tokens = 93, .answer_tokens = 5}, {.prompt_tokens = 1, .answer_tokens = 2},
};

static void print_step(int step, const Batch* batch, double error) {
  printf("step %2d, new / cached tokens:", step);
  for (int sequence = 0; sequence < MAX_SEQUENCES; ++sequence) {
    const int new_tokens = batch->first_token[sequence + 1] - batch->first_token[sequence];
    printf("  %2d /%3d", new_tokens, batch->lengths[sequence]);
  }
  printf("   error %.4f\n", error);
}

int main(void) {
  static Batch batch;
  static Output out;
  Token tokens[MAX_TOKENS];
  Scheduler scheduler = scheduler_for(requests, sizeof requests / sizeof *requests);
  Attention* const layer = attention_create();
  int served = 0, wrong_steps = 0;

  for (int step = 0, count; (count = schedule(&scheduler, &batch, tokens)) > 0; ++step) {
    double error = 0;
    attention_run(layer, &batch, out);
    for (int row = 0; row < count; ++row) {
      error = fmax(error, attention_error(tokens[row], out[row]));
    }
    print_step(step, &batch, error);
    served += count;
    wrong_steps += error > kTolerance;
  }

  attention_destroy(layer);
  printf("%d tokens served, %d steps wrong\n", served, wrong_steps);
  return wrong_steps == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
