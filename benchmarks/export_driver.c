// Times calls of the export "model" on the tensors in the file "inputs". Each is its treadle_tensor, its size in bytes,
// and those bytes. The arguments are the threads, and the seconds to go on for. It prints the median of one call.

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int compare(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

int main(int count, char **arguments) {
  static double times[1 << 16];
  treadle_tensor inputs[TREADLE_MODEL_INPUTS], outputs[TREADLE_MODEL_OUTPUTS];
  FILE *file = fopen("inputs", "rb");
  for (treadle_tensor *each = inputs; each < inputs + TREADLE_MODEL_INPUTS; each++) {
    int64_t bytes;
    if (!fread(each, sizeof *each, 1, file) || !fread(&bytes, sizeof bytes, 1, file)) return 1;
    if (!fread(each->data = malloc(bytes), bytes, 1, file)) return 1;
  }
  treadle_model *model;
  treadle_error error;
  if (treadle_model_create(&model, NULL, atoi(arguments[1]), &error)) return puts(error.message), 1;
  int calls = 0;
  for (double end = now() + atof(arguments[2]); !calls || (now() < end && calls < 1 << 16); calls++) {
    double start = now();
    if (treadle_model_run(model, inputs, outputs, &error)) return puts(error.message), 1;
    times[calls] = now() - start;
  }
  qsort(times, calls, sizeof *times, compare);
  printf("%f\n", times[calls / 2]);
  treadle_model_destroy(model);
}
