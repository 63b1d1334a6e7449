// The part of DLPack 1.3's binary interface through which torch lends and makes tensors. With it the kernels need
// neither torch's headers nor a build for each of its releases. See https://dmlc.github.io/dlpack/latest/c_api.html.
#pragma once
#include <cstdint>

namespace dlpack {

constexpr int32_t CPU = 1;
enum Code : uint8_t { INT = 0, UINT = 1, FLOAT = 2, BFLOAT = 4, BOOL = 6 };

struct Type {
  uint8_t code, bits;
  uint16_t lanes = 1;
  bool operator==(Type other) const { return code == other.code && bits == other.bits && lanes == other.lanes; }
};

struct Tensor {
  void* data;
  int32_t device_type, device_id, ndim;
  Type type;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Managed {
  uint32_t version[2];
  void *context, *deleter;
  uint64_t flags;
  Tensor tensor;
};

struct Exchange {
  uint32_t version[2];
  void* previous;
  int (*allocate)(Tensor* prototype, Managed** out, void* context, void (*fail)(void*, const char*, const char*));
  void* managed_from_python;
  int (*to_python)(Managed* tensor, void** out);
  int (*borrow)(void* object, Tensor* out);
};

}  // namespace dlpack
