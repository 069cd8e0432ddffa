// Makes each call in the file "calls" on one instance of the export "model", and adds its outputs to the file "results".
// A tensor there is its treadle_tensor, its size in bytes, and those bytes. It needs no headers of the system.

#include <stddef.h>

#include "model.h"

#ifdef __cplusplus
extern "C" {
#endif
void *fopen(const char *, const char *), *malloc(size_t);
size_t fread(void *, size_t, size_t, void *), fwrite(const void *, size_t, size_t, void *);
int fclose(void *);
#ifdef __cplusplus
}
#endif

int main(void) {
  static const int element_bytes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};
  void *calls = fopen("calls", "rb"), *results = fopen("results", "wb");
  treadle_model *model;
  treadle_error error;
  treadle_tensor inputs[TREADLE_MODEL_INPUTS], outputs[TREADLE_MODEL_OUTPUTS];
  int status = treadle_model_create(&model, NULL, 3, &error);
  for (int64_t bytes, count = 0; !status && fread(&inputs[count], sizeof *inputs, 1, calls);) {
    fread(&bytes, sizeof bytes, 1, calls);
    fread(inputs[count].data = malloc(bytes), 1, bytes, calls);
    if ((count = (count + 1) % TREADLE_MODEL_INPUTS)) continue;
    status = treadle_model_run(model, inputs, outputs, &error);
    for (treadle_tensor *each = outputs; !status && each < outputs + TREADLE_MODEL_OUTPUTS; each++) {
      bytes = element_bytes[each->dtype];
      for (int axis = 0; axis < each->rank; axis++) bytes *= each->shape[axis];
      fwrite(each, sizeof *each, 1, results), fwrite(&bytes, sizeof bytes, 1, results);
      fwrite(each->data, 1, bytes, results);
    }
  }
  if (status) fwrite(&error, sizeof error, 1, results);
  fclose(results);
  treadle_model_destroy(model);
  return status;
}
