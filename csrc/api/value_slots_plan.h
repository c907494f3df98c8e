// Whether the Hopper e4m3 kernel transposes V once for all items, and the room that this takes.
#pragma once

#include "api/dispatch.h"
#include "api/workspace.h"
#include "common/inference_params.h"

namespace fae {

// For a call whose schedule is planned. If the slots are used, its items must come from a queue.
ValueSlots plan_value_slots(InferenceParams const& p, Kernel const& kernel, Device const& device,
                            Carver& carver);

// Enough for every smaller call too.
size_t most_value_slot_bytes(InferenceParams const& p);

}  // namespace fae
