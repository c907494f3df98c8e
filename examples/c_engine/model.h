/* A stand-in for a language model: it makes up each token's q, k and v, and knows what attention
 * should give for them. */
#ifndef MODEL_H
#define MODEL_H

#include <stdint.h>

enum { HEADS = 4, KV_HEADS = 2, HEAD_DIM = 64, CONTEXT = 128 };

typedef uint16_t bf16;
typedef enum { QUERY, KEY, VALUE } Role;

typedef struct {
  int request;
  int position;
} Token;

/* Fills the rows of all of a token's heads. */
void project(Token token, Role role, bf16 rows[][HEAD_DIM]);

/* The angle by which a pair of neighbouring channels turns. */
double rotary_angle(int position, int pair);

/* How far `out` lies from causal attention in double precision, at worst. NaN counts as infinite.
 */
double attention_error(Token token, bf16 out[HEADS][HEAD_DIM]);

#endif
