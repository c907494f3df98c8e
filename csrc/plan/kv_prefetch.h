// Plans the L2 prefetch with which a memory-bound kernel starts (attention/kv_prefetch.cuh).
#pragma once

#include "plan/plan.h"

namespace fae {

KvPrefetch plan_decode_prefetch(InferenceParams const& params, Device const& device);

// `params.schedule` must be planned already.
KvPrefetch plan_prefill_prefetch(InferenceParams const& params, Device const& device);

}  // namespace fae
