// The arguments of absorbed MLA and of sparse attention. Each has a form that the kernels know, and
// these functions turn a call into that form. They only change views, and copy nothing.
#pragma once

#include "api/argument.h"

namespace fae {

// If qv is given without q and k, this makes those views of no channels.
fae_forward_args with_rotary_parts(fae_forward_args args);

// The largest head size that q and k may have beside this v.
int max_head_dim_qk(fae_tensor const& k, fae_tensor const& v);

// Checks the layout and the head size of q or k, which may have no channels in a call with qv.
void check_qk_layout(char const* name, fae_tensor const& tensor, Layout layout,
                     fae_forward_args const& args);

void check_qv(fae_forward_args const& args, Pointers pointers);

// Whether a wide v is the first channels of k, and few enough remain to be the rotary ones.
bool v_is_latent_of_k(fae_forward_args const& args);

// The same call with those channels of q as qv, and only the others in q and k.
fae_forward_args with_latent_as_qv(fae_forward_args args);

// Checks `indices`, and that the call has no option that sparse attention lacks.
void check_sparse(fae_forward_args const& args, Pointers pointers);

// A sparse call as one over a paged cache, in which each token is a sequence and each slot a page.
// Its block_table holds the lists of the first KV head.
fae_forward_args sparse_as_paged(fae_forward_args args);

}  // namespace fae
