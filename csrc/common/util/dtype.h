// The 16-bit formats that the kernels take.
#pragma once

namespace fae {

enum class DType { fp16, bf16 };

}  // namespace fae
