// The C functions that put errors into words.
#include "api/call.h"

char const* fae_last_error() { return fae::last_error; }

char const* fae_index_error_message(int32_t error) {
  switch (error) {
    case FAE_INDEX_OK:
      return "No index error.";
    case FAE_BAD_CU_SEQLENS_Q:
      return "cu_seqlens_q held an offset that was negative, fell, or lay past the end of q, so "
             "that call's results are NaN. Give offsets that rise from 0 to at most q's length.";
    case FAE_BAD_CU_SEQLENS_K:
      return "cu_seqlens_k held an offset that was negative, fell, or lay past the end of k, so "
             "that call's results are NaN. Give offsets that rise from 0 to at most k's length.";
    case FAE_BAD_SEQUSED_Q:
      return "seqused_q held a count that was negative or longer than its sequence, so that "
             "sequence's results are NaN. Give counts from 0 to each sequence's length.";
    case FAE_BAD_SEQUSED_K:
      return "seqused_k or cache_seqlens held a count that was negative or longer than its "
             "sequence or cache, so that sequence's results are NaN. Give counts from 0 to that "
             "length.";
    case FAE_BAD_BLOCK_TABLE:
      return "block_table held a page that the cache does not have, in an entry that was used. "
             "Nothing was written there, and rows that see it are NaN. Give pages from 0 to the "
             "last of k_cache.";
    case FAE_BAD_CACHE_BATCH_IDX:
      return "cache_batch_idx held a row that the cache does not have. Nothing was written for "
             "that sequence, and its results are NaN. Give rows from 0 to the last of k_cache, "
             "or with pages to the last of block_table.";
    case FAE_BAD_CACHE_LEFTPAD:
      return "cache_leftpad held a slot that was negative or past cache_seqlens, so that "
             "sequence's results are NaN. Give slots from 0 to where each cache ends.";
    case FAE_CACHE_IS_FULL:
      return "cache_seqlens left no room for the new tokens of a sequence. None of them was "
             "written, and its results are NaN. Give it a longer cache, or more pages in "
             "block_table.";
    case FAE_ROTARY_IS_SHORT:
      return "rotary_cos ended before a position that cache_seqlens called for. Nothing was "
             "written for that sequence, and its results are NaN. Give tables with a row for every "
             "position.";
    case FAE_DESCALE_IS_SHORT:
      return "q_descale, k_descale or v_descale had too few blocks for a sequence, whose results "
             "are NaN. Give one for every 128 tokens of the longest sequence.";
    case FAE_BAD_CU_SEQLENS_K_NEW:
      return "cu_seqlens_k_new held an offset that was negative, fell, or lay past the end of k. "
             "Nothing was appended, and that call's results are NaN. Give offsets that rise from 0 "
             "to at most k's length.";
    case FAE_BAD_SLOTS:
      return "slots held a slot that the cache does not have, so that token was not written. Give "
             "slots from 0 to the last of k_cache, or -1 to skip a token.";
    case FAE_BAD_INDICES:
      return "indices held a slot that k does not have, so the rows of that list are NaN. Give "
             "slots from 0 to the last of k, or -1 for none.";
    default:
      return "The error word holds a value that no kernel writes. Zero it before the first call.";
  }
}
