// The extension module. setup.py builds it once for each instruction set, whose name is INSTRUCTION_SET.
#define JOINED(a, b) a##b
#define INITIALIZER(name) JOINED(PyInit_, name)
#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)
#define MODULE_NAME "neurologic_kernels.native." NAME_OF(INSTRUCTION_SET)

#include "binding.h"
#include "candidates.h"
#include "embedding.h"
#include "expand.h"
#include "finish.h"
#include "fit.h"
#include "fork.h"
#include "forward.h"
#include "packed.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// The instruction sets that this processor runs, the best first.
static Arg instruction_sets(Arg) {
  const char* names = "portable";
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) names = "avx2 portable";
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vnni"))
    names = "avx512 avx2 portable";
#elif defined(__aarch64__) && defined(__APPLE__)
  names = "dotprod portable";
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names = "dotprod portable";
#endif
  return {hold(PyUnicode_FromString(names))};
}

// Calls `function` with the tuple of its arguments, and turns what it throws into a Python exception.
template <Arg (*function)(Arg)>
static PyObject* entry(PyObject*, PyObject* args) {
  const size_t first = held.size();
  PyObject* result = nullptr;
  try {
    result = Py_NewRef(function({args}).object);
  } catch (const PythonError&) {
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
  while (held.size() > first) {
    PyObject* last = held.back();
    held.pop_back();
    Py_DECREF(last);
  }
  return result;
}

static Arg connect_to_torch(Arg) {
  const Arg torch{hold(PyImport_ImportModule("torch"))}, tensor = torch["Tensor"];
  exchange = static_cast<dlpack::Exchange*>(
      PyCapsule_GetPointer(tensor["__dlpack_c_exchange_api__"].object, "dlpack_exchange_api"));
  if (!exchange) throw PythonError{};
  require(exchange->version[0] == 1 && exchange->borrow, "this torch lends its tensors in another way");
  tensor_class = reinterpret_cast<PyTypeObject*>(Py_NewRef(tensor.object));
  get_num_threads = Py_NewRef(torch["get_num_threads"].object);
  return {Py_None};
}

#define METHOD(name) {#name, entry<name>, METH_VARARGS, nullptr}

static PyMethodDef methods[] = {
    METHOD(instruction_sets), METHOD(linear),
    METHOD(forked_attention), METHOD(bind_ops),
    METHOD(run_ops),          METHOD(vocab_scan),
    METHOD(soft_embedding),   METHOD(trie_count),
    METHOD(ban_mask),         METHOD(grouped_topk),
    METHOD(bind_matcher),     METHOD(advance),
    METHOD(advance_packed),   METHOD(empty_offer),
    METHOD(fill_offer),       METHOD(rank_candidates),
    METHOD(finish),           METHOD(fork_beams),
    METHOD(free_slots),       METHOD(append_slots),
    METHOD(write_blocks),     METHOD(read_blocks),
    METHOD(fit_scales),       METHOD(convolve),
    METHOD(delta_rule),       {},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, MODULE_NAME, nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

PyMODINIT_FUNC INITIALIZER(INSTRUCTION_SET)() {
  PyObject* connected = entry<connect_to_torch>(nullptr, nullptr);
  if (!connected) return nullptr;
  Py_DECREF(connected);
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddIntConstant(module, "LANES", LANES)) Py_CLEAR(module);
  return module;
}
