// The formats that the kernels take.
#pragma once

namespace fae {

enum class DType { fp16, bf16 };

// Which of the inputs are e4m3 instead.
enum class Fp8Inputs { none, kv, qkv };

}  // namespace fae
