// The formats that the kernels take.
#pragma once

namespace fae {

enum class DType { fp16, bf16 };

// Which inputs are e4m3, in place of the DType.
enum class Fp8Inputs { none, kv, qkv };

}  // namespace fae
