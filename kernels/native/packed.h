// One hypothesis by one token, on a state that is packed into bytes. The reference is in constraints/packed.py.
#pragma once
#include <cstring>

#include "matcher.h"

// Hands out views [1, 1, ...] of one buffer, end to end. The widest types must come first.
class Carver {
  std::vector<i64> words;
  size_t used = 0;

 public:
  explicit Carver(size_t bytes) : words(bytes / sizeof(i64) + 1) {}
  char* data() { return reinterpret_cast<char*>(words.data()); }
  size_t size() const { return used; }

  template <class T, int N>
  void carve(Tensor<T, N>& view, i64 count = 1) {
    require(count >= 0 && used + count * sizeof(T) <= words.size() * sizeof(i64), "a packed state is too short");
    view.data = reinterpret_cast<T*>(data() + used), used += count * sizeof(T);
    view.shape.fill(1), view.strides.fill(1), view.shape[N - 1] = count;
  }

  MatchState state(const Matcher& matcher, i64 automata) {
    MatchState s;
    carve(s.nodes, automata), carve(s.carry), carve(s.earned), carve(s.credit), carve(s.seen, matcher.flags);
    carve(s.progress, matcher.n_spellings), carve(s.met, matcher.clauses), carve(s.opening);
    return s;
  }
};

// Returns the new state, and then the other parts of Match as Python's numbers.
inline Arg advance_packed(Arg args) {
  const Matcher& matcher = unbound<Matcher>(args[0]);
  const i64 automata = args[1].integer(), token = args[3].integer();
  char* bytes;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(args[2].object, &bytes, &size)) throw PythonError{};
  Carver before(size), after(size), rest(4 * sizeof(i64));
  std::memcpy(before.data(), bytes, size);
  const MatchState state = before.state(matcher, automata);
  require(before.size() == size_t(size), "a packed state is too long");
  Match out{after.state(matcher, automata), {}, {}, {}, {}, {}, {}, {}};
  Tensor<i64, 1> tokens;
  rest.carve(tokens), rest.carve(out.need), rest.carve(out.partial);
  for (auto* flag : {&out.allowed, &out.can_end, &out.satisfied, &out.stopped, &out.guided}) rest.carve(*flag);
  tokens[0] = token;
  matcher.advance(state, 0, 0, tokens, true, args[4].truth(), out);
  const auto truth = [](const Tensor<bool, 2>& flag) { return *flag.data ? Py_True : Py_False; };
  return {hold(Py_BuildValue("y#OOOOLdO", after.data(), size, truth(out.allowed), truth(out.can_end),
                             truth(out.satisfied), truth(out.stopped), static_cast<long long>(*out.need.data),
                             double(*out.partial.data), truth(out.guided)))};
}
