#include "model.h"

#include <math.h>
#include <string.h>

/* bf16 is the upper half of a float. */
static bf16 cut_to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (bf16)(bits >> 16);
}

static double from_bf16(bf16 stored) {
  const uint32_t bits = (uint32_t)stored << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* A hash of its arguments. Queries and keys are the larger, so that some keys stand out. */
static bf16 activation(Token token, Role role, int head, int channel) {
  uint32_t hash = (uint32_t)(token.request * CONTEXT + token.position) * 3 + role;
  hash = (hash * HEADS + head) * HEAD_DIM + channel;
  for (int round = 0; round < 3; ++round) hash = (hash ^ hash >> 15) * 2654435761u;
  const float uniform = (float)(hash >> 8) / (1 << 23) - 1;
  return cut_to_bf16(role == VALUE ? uniform : 2 * uniform);
}

void project(Token token, Role role, bf16 rows[][HEAD_DIM]) {
  for (int head = 0; head < (role == QUERY ? HEADS : KV_HEADS); ++head) {
    for (int c = 0; c < HEAD_DIM; ++c) rows[head][c] = activation(token, role, head, c);
  }
}

double rotary_angle(int position, int pair) {
  return position * pow(10000, -2.0 * pair / HEAD_DIM);
}

static void rotated(Token token, Role role, int head, double row[HEAD_DIM]) {
  for (int c = 0; c < HEAD_DIM; c += 2) {
    const double angle = rotary_angle(token.position, c / 2);
    const double x = from_bf16(activation(token, role, head, c));
    const double y = from_bf16(activation(token, role, head, c + 1));
    row[c] = x * cos(angle) - y * sin(angle);
    row[c + 1] = y * cos(angle) + x * sin(angle);
  }
}

static void attend(Token token, int head, double out[HEAD_DIM]) {
  const int kv_head = head / (HEADS / KV_HEADS);
  double q[HEAD_DIM], k[HEAD_DIM], weighted[HEAD_DIM] = {0}, total_weight = 0;
  rotated(token, QUERY, head, q);
  for (Token seen = {token.request, 0}; seen.position <= token.position; ++seen.position) {
    double product = 0;
    rotated(seen, KEY, kv_head, k);
    for (int c = 0; c < HEAD_DIM; ++c) product += q[c] * k[c];
    const double weight = exp(product / sqrt(HEAD_DIM));
    total_weight += weight;
    for (int c = 0; c < HEAD_DIM; ++c) {
      weighted[c] += weight * from_bf16(activation(seen, VALUE, kv_head, c));
    }
  }
  for (int c = 0; c < HEAD_DIM; ++c) out[c] = weighted[c] / total_weight;
}

double attention_error(Token token, bf16 out[HEADS][HEAD_DIM]) {
  double worst = 0;
  for (int head = 0; head < HEADS; ++head) {
    double expected[HEAD_DIM];
    attend(token, head, expected);
    for (int c = 0; c < HEAD_DIM; ++c) {
      const double error = fabs(from_bf16(out[head][c]) - expected[c]);
      worst = isnan(error) ? INFINITY : fmax(worst, error);
    }
  }
  return worst;
}
