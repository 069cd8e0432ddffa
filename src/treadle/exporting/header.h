/* A function that Treadle exported. Its inputs, outputs and state are listed at the end. */
#ifndef ${UPPER}_H
#define ${UPPER}_H

#include <stdint.h>

/* These are the same in every export. */
#ifndef TREADLE_EXPORT_TYPES
#define TREADLE_EXPORT_TYPES

#define TREADLE_MOST_AXES $MOST_AXES

enum {
$DTYPES
};

typedef enum {
  TREADLE_OK,
  TREADLE_BAD_ARGUMENT,    /* A null or misaligned pointer, or a wrong dtype or number of axes. */
  TREADLE_BAD_SIZE,        /* The export does not take these sizes. */
  TREADLE_BAD_INDEX,       /* An index in the data is out of range. */
  TREADLE_BAD_VALUE,       /* The function refuses the data, as a solver does a singular matrix. */
  TREADLE_OUT_OF_MEMORY,
  TREADLE_BAD_WEIGHTS,     /* The weights file is missing, cut short, or another export's. */
  TREADLE_BAD_PROCESSOR,   /* It lacks instructions that the export uses. */
  TREADLE_BUSY             /* Another thread is using this instance. */
} treadle_status;

/* Dense, with the last axis contiguous. */
typedef struct {
  int64_t shape[TREADLE_MOST_AXES];
  int32_t rank, dtype;
  void *data;
} treadle_tensor;

/* A call that fails fills it in, unless it is given a null pointer. */
typedef struct {
  char message[512];
} treadle_error;

#endif

#ifdef __cplusplus
extern "C" {
#endif

/* An instance has its own state, memory and threads. Several can run at once. */
typedef struct $PREFIX $PREFIX;

/* `weights` is the path of the weights file, or null for the one beside the library.
   `threads` counts the caller's own. 0 means one for each core, up to as many as the export was planned for. */
treadle_status ${PREFIX}_create($PREFIX **instance, const char *weights, int threads, treadle_error *error);

/* Fills in `outputs`. Their data is the instance's, and lasts until its next run, which may take it as an input.
   A run that fails leaves the state as it was. */
treadle_status ${PREFIX}_run($PREFIX *instance, const treadle_tensor *inputs, treadle_tensor *outputs, treadle_error *error);

/* A tensor that the function writes. Between runs, its data may be read and changed. */
treadle_status ${PREFIX}_state($PREFIX *instance, int number, treadle_tensor *state, treadle_error *error);

/* Gives all the state the values that it had when it was exported. */
treadle_status ${PREFIX}_reset($PREFIX *instance, treadle_error *error);

void ${PREFIX}_destroy($PREFIX *instance);

/* JSON, with the full name, dtype and shape of each input, output and state. A size that varies is null. */
const char *${PREFIX}_describe(void);

#ifdef __cplusplus
}
#endif

$PORTS
$NEEDS
#endif
