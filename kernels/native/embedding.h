// The soft embedding, which is attention over the vocabulary. The reference is in embedding.py.
#pragma once
#include "attention.h"
#include "scan.h"

inline Arg soft_embedding(Arg args) {
  const Rows logits = rows_of(args[0].named("logits"));
  const Weights table(args[1].named("table"));
  require(table.count == logits.width, "the table needs a row for each logit");
  const float factor = std::min(1 / args[2].real(), 1e30f), keep[QUERIES] = {1, 1, 1};
  const i64 rows = logits.count, vocab = logits.width, padded = round_up(table.width, SPAN),
            own_size = (rows + KEYS) * padded;
  const auto result = full<float>(0, rows, table.width);
  const Rows out = rows_of(result);
  const int threads = threads_for(1.0 * rows * vocab * table.width);
  std::vector<float> peaks(rows), totals(rows), scratch(threads * own_size);

  on_threads(threads, [&] {
#pragma omp for
    for (i64 row = 0; row < rows; row++) {
      peaks[row] = peak_of(logits[row], vocab);
      totals[row] = sum_of_exps(logits[row], vocab, peaks[row], factor);
    }
    float *partial = scratch.data() + omp_get_thread_num() * own_size, *vectors = partial + rows * padded;
    const float* values[KEYS];
#pragma omp for schedule(static)
    for (i64 start = 0; start < vocab; start += KEYS) {
      const i64 n = std::min<i64>(KEYS, vocab - start);
      for (i64 t = 0; t < n; t++) {
        for (i64 d = 0; d < table.width; d += LANES) store(vectors + t * padded + d, table.read(start + t, d));
        values[t] = vectors + t * padded;
      }
      for (i64 first = 0; first < rows; first += QUERIES) {
        with_constant<QUERIES>(rows - first, [&](auto count) {
          float weights[count * KEYS];
          for (i64 q = 0; q < count; q++) {
            for (i64 t = 0; t < n; t += LANES) {
              const Floats exponent =
                  (load_up_to(logits[first + q] + start + t, n - t, -INFINITY) - peaks[first + q]) * factor;
              store(weights + q * KEYS + t, exponent < -60 ? Floats{} : exp(exponent));
            }
          }
          add_weighted<count>(partial + first * padded, padded, keep, weights, values, n);
        });
      }
    }
#pragma omp for
    for (i64 row = 0; row < rows; row++)
      for (int thread = 0; thread < threads; thread++)
        for (i64 d = 0; d < table.width; d++)
          out[row][d] += scratch[thread * own_size + row * padded + d] / totals[row];
  });
  return result.source;
}
