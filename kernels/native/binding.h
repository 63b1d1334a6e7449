// Python's objects as the kernels see them: arguments, tensors that check every index, and results.
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "dlpack.h"

using i64 = int64_t;
using i32 = int32_t;
using i16 = int16_t;
enum class bfloat16 : uint16_t {};
enum class float16 : uint16_t {};

struct PythonError {};  // Python's own exception is already set

inline const dlpack::Exchange* exchange;
inline PyTypeObject* tensor_class;
inline thread_local std::vector<PyObject*> held;  // references that last until the call from Python returns

inline PyObject* hold(PyObject* object) {
  if (!object) throw PythonError{};
  return held.emplace_back(object);
}

// Python looks an attribute up much faster by an interned name. `literal` is known by its address.
inline PyObject* interned(const char* literal) {
  static std::pair<const char*, PyObject*> known[1024];
  auto& [key, name] = known[uintptr_t(literal) % 1024];
  if (key != literal) {
    PyObject* made = Py_NewRef(hold(PyUnicode_InternFromString(literal)));
    Py_XDECREF(name);
    key = literal, name = made;
  }
  return name;
}

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

[[noreturn, gnu::cold, gnu::noinline]] inline void bad_index(const char* name, i64 index, i64 size) {
  throw std::out_of_range("index " + std::to_string(index) + " is out of range for " + name + ", of size " +
                          std::to_string(size));
}

template <class T>
constexpr dlpack::Type type_of() {
  using namespace dlpack;
  constexpr Code code = std::is_same_v<T, bool>                                  ? BOOL
                        : std::is_same_v<T, bfloat16>                            ? BFLOAT
                        : std::is_same_v<T, float16> || std::is_same_v<T, float> ? FLOAT
                        : std::is_signed_v<T>                                    ? INT
                                                                                 : UINT;
  return {code, 8 * sizeof(T)};
}

// An argument, or a field of one. Its name is for error messages.
struct Arg {
  PyObject* object;
  const char* name = "an argument";

  Arg operator[](const char* field) const { return {hold(PyObject_GetAttr(object, interned(field))), field}; }
  Arg operator[](int at) const { return {hold(PySequence_GetItem(object, at)), name}; }
  Arg named(const char* other) const { return {object, other}; }
  bool given() const { return object != Py_None; }
  bool is_tensor() const { return PyObject_TypeCheck(object, tensor_class); }
  bool truth() const { return checked(PyObject_IsTrue(object)); }
  int size() const { return checked(PySequence_Size(object)); }
  i64 integer() const { return checked(PyLong_AsLongLong(object)); }
  float real() const { return checked(PyFloat_AsDouble(object)); }
  bool equals(const char* text) const { return !checked(PyUnicode_CompareWithASCIIString(object, text)); }
  Arg contiguous() const { return {hold(PyObject_CallMethod(object, "contiguous", nullptr)), name}; }
  [[noreturn]] void refuse(const std::string& why) const { throw std::invalid_argument(name + why); }

  // Its shape and strides are lent by torch, and hold only while this thread has the GIL.
  dlpack::Tensor borrow() const {
    dlpack::Tensor lent;
    if (!is_tensor()) refuse(" must be a tensor");
    if (exchange->borrow(object, &lent)) throw PythonError{};
    if (lent.device_type != dlpack::CPU) refuse(" must be on the CPU");
    lent.data = static_cast<char*>(lent.data) + lent.byte_offset;
    return lent;
  }

  template <class T>
  static T checked(T value) {
    if (value == -1 && PyErr_Occurred()) throw PythonError{};
    return value;
  }
};

// A view of N dimensions, with any strides. An argument of None gives an empty one.
template <class T, int N>
struct Tensor {
  T* data = nullptr;
  std::array<i64, N> shape{}, strides{};
  Arg source{Py_None};

  Tensor() = default;
  [[gnu::noinline]] Tensor(Arg arg) : source(arg) {
    if (!arg.given()) return;
    const dlpack::Tensor lent = arg.borrow();
    if (!(lent.type == type_of<T>())) arg.refuse(" has the wrong dtype");
    if (lent.ndim != N) arg.refuse(" must have " + std::to_string(N) + " dimensions");
    data = static_cast<T*>(lent.data);
    std::copy_n(lent.shape, N, shape.begin());
    std::copy_n(lent.strides, N, strides.begin());
  }

  bool given() const { return source.given(); }
  i64 size() const { return shape[0]; }

  [[gnu::always_inline]] decltype(auto) operator[](i64 at) const {
    if (uint64_t(at) >= uint64_t(shape[0])) bad_index(source.name, at, shape[0]);
    if constexpr (N == 1) {
      return data[at * strides[0]];
    } else {
      Tensor<T, N - 1> part;
      part.data = data + at * strides[0], part.source = source;
      for (int d = 1; d < N; d++) part.shape[d - 1] = shape[d], part.strides[d - 1] = strides[d];
      return part;
    }
  }

  Tensor<T, 1> column(i64 at) const {
    Tensor<T, 1> part;
    if (uint64_t(at) >= uint64_t(shape[1])) bad_index(source.name, at, shape[1]);
    part.data = data + at * strides[1], part.shape = {shape[0]}, part.strides = {strides[0]}, part.source = source;
    return part;
  }

  bool contains(T value) const {
    for (i64 at = 0; at < size(); at++)
      if (data[at * strides[0]] == value) return true;
    return false;
  }

  // The same values with a last stride of 1, for vector loads.
  Tensor dense() const { return shape[N - 1] > 1 && strides[N - 1] != 1 ? Tensor(source.contiguous()) : *this; }

  // For data that is written, or is too large to copy.
  const Tensor& contiguous() const {
    if (std::count(shape.begin(), shape.end(), 0)) return *this;
    for (i64 d = N - 1, stride = 1; d >= 0; stride *= shape[d--])
      if (shape[d] > 1 && strides[d] != stride) source.refuse(" must be contiguous");
    return *this;
  }

  const Tensor& shaped(std::array<i64, N> wanted) const {
    if (shape != wanted) source.refuse(" has a shape that does not fit the other arguments");
    return *this;
  }
};

template <class T>
void copy_row(const Tensor<T, 1>& to, const Tensor<T, 1>& from) {
  from.shaped(to.shape);
  if (to.strides[0] == 1 && from.strides[0] == 1) return void(std::copy_n(from.data, to.size(), to.data));
  for (i64 at = 0; at < to.size(); at++) to[at] = from[at];
}

[[gnu::noinline]] inline Arg allocate(dlpack::Type type, int ndim, i64* shape) {
  dlpack::Tensor prototype{nullptr, dlpack::CPU, 0, ndim, type, shape, nullptr, 0};
  dlpack::Managed* managed;
  void* object;
  const auto fail = [](void*, const char*, const char* why) { PyErr_SetString(PyExc_MemoryError, why); };
  require(std::all_of(shape, shape + ndim, [](i64 size) { return size >= 0; }), "a size is negative");
  if (exchange->allocate(&prototype, &managed, nullptr, fail) || exchange->to_python(managed, &object))
    throw PythonError{};
  return {hold(static_cast<PyObject*>(object)), "a result"};
}

template <class T, class... Sizes>
Tensor<T, sizeof...(Sizes)> empty(Sizes... sizes) {
  i64 shape[] = {i64(sizes)...};
  return allocate(type_of<T>(), sizeof...(Sizes), shape);
}

template <class T, class... Sizes>
Tensor<T, sizeof...(Sizes)> full(T value, Sizes... sizes) {
  const auto made = empty<T>(sizes...);
  std::fill_n(made.data, (i64(sizes) * ...), value);
  return made;
}

inline PyObject* object_of(Arg arg) { return arg.object; }
template <class T, int N>
PyObject* object_of(const Tensor<T, N>& tensor) {
  return tensor.source.object;
}

template <class... Parts>
Arg tuple(const Parts&... parts) {
  return {hold(PyTuple_Pack(sizeof...(Parts), object_of(parts)...))};
}

// A C++ value for Python to keep, along with every object that was read to make it.
template <class T>
struct Bound {
  T value;
  std::vector<PyObject*> references;

  ~Bound() {
    for (PyObject* object : references) Py_DECREF(object);
  }
};

template <class T>
inline char capsule_name[] = MODULE_NAME;  // each type's has its own address

template <class Make, class T = std::invoke_result_t<Make>>
Arg bound(Make make) {
  const size_t first = held.size();
  std::unique_ptr<Bound<T>> made(new Bound<T>{make(), {}});
  made->references.assign(held.begin() + first, held.end());
  held.resize(first);
  const auto destroy = [](PyObject* own) { delete static_cast<Bound<T>*>(PyCapsule_GetPointer(own, capsule_name<T>)); };
  const Arg capsule{hold(PyCapsule_New(made.get(), capsule_name<T>, destroy))};
  made.release();
  return capsule;
}

template <class T>
const T& unbound(Arg capsule) {
  require(PyCapsule_IsValid(capsule.object, capsule_name<T>) && PyCapsule_GetName(capsule.object) == capsule_name<T>,
          "a capsule is of another kind, or from another build");
  return static_cast<Bound<T>*>(PyCapsule_GetPointer(capsule.object, capsule_name<T>))->value;
}

// While one lives, other Python threads run, and nothing may touch a Python object.
class WithoutGil {
  PyThreadState* state = PyEval_SaveThread();

 public:
  ~WithoutGil() { PyEval_RestoreThread(state); }
};
