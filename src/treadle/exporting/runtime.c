// The functions of header.h. Generated constants and tables come before this text, and the plans after it.

#define copy_bytes __builtin_memcpy
#define zero_bytes(start, bytes) __builtin_memset(start, 0, bytes)
#define COUNT(array) (int)(sizeof(array) / sizeof *(array))
#define WORD(pointer) (int64_t)(uintptr_t)(pointer)

typedef int64_t kernel(const int64_t *arguments, int64_t start, int64_t end, char *scratch);
typedef struct { char *start; void *allocation; int64_t bytes; } block;
typedef struct NAME instance;

struct NAME {
  char *weights, *scratches[MOST_THREADS];
  int64_t threads, process, fault[FAULT_WORDS];
  int is_busy;
  block pool, scratch, state[STATES + 1], blocks[MOST_BLOCKS + 1];
  block copies[INPUTS + 1];  // Of inputs that lie in memory which the run may overwrite.
};

// Runs the plan that serves the call's integers, which are the sizes of its tensors and the values of its variables.
static treadle_status run_plan(instance *, const int64_t *given, char **inputs, treadle_tensor *, treadle_error *);

// Messages.

static char *put_text(char *at, char *end, const char *text) {
  while (*text && at < end) *at++ = *text++;
  return at;
}

static char *put_number(char *at, char *end, int64_t number) {
  char digits[21] = {0}, *first = digits + 20;
  uint64_t rest = number < 0 ? -(uint64_t)number : number;
  do *--first = '0' + rest % 10; while (rest /= 10);
  if (number < 0) *--first = '-';
  return put_text(at, end, first);
}

// In `format`, %s stands for the text, and %1 and %2 for the numbers.
static treadle_status fail(treadle_error *error, treadle_status status, const char *format, const char *text,
                           int64_t first, int64_t second) {
  if (!error) return status;
  char *at = error->message, *end = at + sizeof error->message - 1;
  for (; *format && at < end; format++) {
    char mark = *format == '%' ? format[1] : 0;
    if (mark == 's') at = put_text(at, end, text), format++;
    else if (mark == '1' || mark == '2') at = put_number(at, end, mark == '1' ? first : second), format++;
    else *at++ = *format;
  }
  *at = 0;
  return status;
}

// Arithmetic on sizes. It saturates, so that a size too large for an int64 is refused and never wraps to a small one.

static int64_t add(int64_t a, int64_t b) {
  if (a == INT64_MAX || b == INT64_MAX) return INT64_MAX;
  return __builtin_elementwise_add_sat(a, b);
}

static int64_t multiply(int64_t a, int64_t b) {
  uint64_t left = a < 0 ? -(uint64_t)a : a, right = b < 0 ? -(uint64_t)b : b;
  // Testing for overflow in any plainer way needs a helper from the compiler's library on WebAssembly.
  if (left && right > INT64_MAX / left) return (a < 0) == (b < 0) ? INT64_MAX : -INT64_MAX;
  return a * b;
}

// Rounded down. A size that has saturated stays so.
static int64_t quotient(int64_t a, int64_t b) {
  if (b <= 0) return 0;
  if (a == INT64_MAX) return a;
  return a % b < 0 ? a / b - 1 : a / b;
}

static int64_t modulo(int64_t a, int64_t b) {
  if (b <= 0) return 0;
  return a % b < 0 ? a % b + b : a % b;
}

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

// Memory.

static void release(block *own) {
  release_memory(own->allocation);
  *own = (block){0};
}

// Makes room for `bytes`. What the block held is lost if it has to grow.
static treadle_status reserve(block *own, int64_t bytes, treadle_error *error) {
  if (own->start && bytes <= own->bytes) return TREADLE_OK;
  int64_t room = larger(bytes, own->bytes + own->bytes / 2);
  release(own);
  if (room <= PTRDIFF_MAX - ALIGNMENT) own->allocation = zeroed_memory(room + ALIGNMENT);
  if (!own->allocation) return fail(error, TREADLE_OUT_OF_MEMORY, "cannot allocate %1 bytes.", NULL, room, 0);
  own->start = (char *)own->allocation + -(uintptr_t)own->allocation % ALIGNMENT;
  own->bytes = room;
  return TREADLE_OK;
}

static int overlaps(const block *blocks, int count, const char *start, int64_t bytes) {
  for (const block *each = blocks; each < blocks + count; each++)
    if (WORD(start) < WORD(each->start) + each->bytes && WORD(each->start) < add(WORD(start), bytes)) return 1;
  return 0;
}

static int64_t bytes_of(const treadle_tensor *tensor) {
  int64_t bytes = element_bytes[tensor->dtype];
  for (int axis = 0; axis < tensor->rank; axis++) bytes = multiply(bytes, tensor->shape[axis]);
  return bytes;
}

// Kernels.

#if defined(__wasm__)
static void share(char *pool, int64_t threads, kernel *code, const int64_t *arguments, char **scratches, int64_t tasks) {}
static void stop_workers(char *pool) {}
#else
#define share NAMED(share)
#define stop_workers NAMED(stop_workers)
void share(char *pool, int64_t threads, kernel *code, const int64_t *arguments, char **scratches, int64_t tasks);
void stop_workers(char *pool);
#endif

// Each of `arguments` is a word of the frame and an addend. Tables of them take less room than code that adds them up.
static void launch(instance *self, kernel *code, int is_threaded, const int64_t *frame, const argument *arguments, int count) {
  int64_t values[MOST_ARGUMENTS + 1];
  for (int number = 0; number < count; number++) values[number] = frame[arguments[number].word] + arguments[number].addend;
  int64_t tasks = is_threaded && self->threads > 1 ? code(values, 0, 0, self->scratches[0]) : 1;
  if (tasks > 1) share(self->pool.start, self->threads, code, values, self->scratches, tasks);
  else code(values, 0, INT64_MAX, self->scratches[0]);
}

// Instances.

static treadle_status open_weights(instance *self, const char *path, treadle_error *error) {
#if WEIGHTS_ARE_INSIDE
  self->weights = (char *)inside_weights;
#else
  char beside[LONGEST_PATH];
  if (!path) {
    find_library(beside);
    char *name = beside;
    for (char *at = beside; *at; at++)
      if (is_separator(*at)) name = at + 1;
    *put_text(name, beside + LONGEST_PATH - 1, WEIGHTS_NAME) = 0;
    path = beside;
  }
  int64_t bytes = 0;
  char *start = map_file(path, &bytes);
  if (!start) return fail(error, TREADLE_BAD_WEIGHTS, "cannot read the weights file %s.", path, 0, 0);
  int is_own = bytes == WEIGHTS_BYTES;
  for (int at = 0; is_own && at < COUNT(weights_label); at++) is_own = (uint8_t)start[at] == weights_label[at];
  if (!is_own) {
    unmap_file(start, bytes);
    const char *format = bytes == WEIGHTS_BYTES ? "the weights file is not the %s that was exported with this library."
                                                : "the weights file has %1 bytes, but this library's %s has %2.";
    return fail(error, TREADLE_BAD_WEIGHTS, format, WEIGHTS_NAME, bytes, WEIGHTS_BYTES);
  }
  self->weights = start;
#endif
  return TREADLE_OK;
}

// Gives the state its first values. A negative offset stands for zeros, which new memory holds already.
static void fill_state(instance *self, int is_new) {
  for (int number = 0; number < STATES; number++) {
    int64_t offset = state_offsets[number], bytes = bytes_of(&state_ports[number].tensor);
    if (offset >= 0) copy_bytes(self->state[number].start, self->weights + offset, bytes);
    else if (!is_new) zero_bytes(self->state[number].start, bytes);
  }
}

static treadle_status prepare(instance *self, const char *weights, treadle_error *error) {
  treadle_status status = open_weights(self, weights, error);
  status = status ?: reserve(&self->pool, POOL_BYTES, error);
  status = status ?: reserve(&self->scratch, SCRATCH_BYTES * self->threads, error);
  for (int number = 0; number < STATES; number++)
    status = status ?: reserve(&self->state[number], bytes_of(&state_ports[number].tensor), error);
  if (status) return status;
  for (int thread = 0; thread < self->threads; thread++) self->scratches[thread] = self->scratch.start + SCRATCH_BYTES * thread;
  fill_state(self, 1);
  return TREADLE_OK;
}

treadle_status NAMED(create)(instance **made, const char *weights, int threads, treadle_error *error) {
  if (!made) return fail(error, TREADLE_BAD_ARGUMENT, "the place for the instance is null.", NULL, 0, 0);
  *made = NULL;
  if (threads < 0 || threads > MOST_THREADS)
    return fail(error, TREADLE_BAD_ARGUMENT, "threads must be from 0 to %1, got %2.", NULL, MOST_THREADS, threads);
  for (const feature *each = features; each->name; each++)
    if (!has_feature(each))
      return fail(error, TREADLE_BAD_PROCESSOR, "this processor lacks %s, which the target " TARGET " uses.", each->name, 0, 0);
  instance *self = zeroed_memory(sizeof *self);
  if (!self) return fail(error, TREADLE_OUT_OF_MEMORY, "cannot allocate %1 bytes.", NULL, sizeof *self, 0);
  if (!threads) threads = core_count() < PLANNED_THREADS ? larger(core_count(), 1) : PLANNED_THREADS;
  self->threads = threads;
  self->process = process_number();
  treadle_status status = prepare(self, weights, error);
  if (status) NAMED(destroy)(self);
  else *made = self;
  return status;
}

void NAMED(destroy)(instance *self) {
  if (!self) return;
  if (self->pool.start && self->process == process_number()) stop_workers(self->pool.start);  // A fork copies no threads.
  if (self->weights && !WEIGHTS_ARE_INSIDE) unmap_file(self->weights, WEIGHTS_BYTES);
  release(&self->pool);
  release(&self->scratch);
  for (int number = 0; number < STATES; number++) release(&self->state[number]);
  for (int number = 0; number < MOST_BLOCKS; number++) release(&self->blocks[number]);
  for (int number = 0; number < INPUTS; number++) release(&self->copies[number]);
  release_memory(self);
}

static treadle_status enter(instance *self, treadle_error *error) {
  if (!self) return fail(error, TREADLE_BAD_ARGUMENT, "the instance is null.", NULL, 0, 0);
  if (__atomic_exchange_n(&self->is_busy, 1, __ATOMIC_ACQUIRE))
    return fail(error, TREADLE_BUSY, "another thread is using this instance. Create one for each thread.", NULL, 0, 0);
  if (self->process != process_number()) self->threads = 1;
  return TREADLE_OK;
}

static treadle_status leave(instance *self, treadle_status status) {
  __atomic_store_n(&self->is_busy, 0, __ATOMIC_RELEASE);
  return status;
}

static treadle_status check_input(const treadle_tensor *given, const port *wanted, treadle_error *error) {
  const treadle_tensor *form = &wanted->tensor;
  if (given->dtype != form->dtype) return fail(error, TREADLE_BAD_ARGUMENT, "input %s has another dtype.", wanted->text, 0, 0);
  if (given->rank != form->rank)
    return fail(error, TREADLE_BAD_ARGUMENT, "input %s must have rank %2, got %1.", wanted->text, given->rank, form->rank);
  for (int axis = 0; axis < form->rank; axis++) {
    int64_t size = given->shape[axis];
    if (form->shape[axis] >= 0 && size != form->shape[axis])
      return fail(error, TREADLE_BAD_SIZE, "input %s has size %1 on axis %2, but that size was fixed when it was exported.",
                  wanted->text, size, axis);
    if (form->shape[axis] < 0 && (size < 1 || size > LARGEST_SIZE))
      return fail(error, TREADLE_BAD_SIZE, "input %s cannot have size %1 on axis %2.", wanted->text, size, axis);
  }
  int64_t unit = element_bytes[form->dtype];
  if (form->dtype >= TREADLE_COMPLEX64) unit /= 2;  // A complex number is aligned as its parts are.
  if (bytes_of(given) && (!given->data || (uintptr_t)given->data % unit))
    return fail(error, TREADLE_BAD_ARGUMENT, "the data of input %s is null or misaligned.", wanted->text, 0, 0);
  return TREADLE_OK;
}

static treadle_status run_checked(instance *self, const treadle_tensor *inputs, treadle_tensor *outputs, treadle_error *error) {
  if ((INPUTS && !inputs) || (OUTPUTS && !outputs))
    return fail(error, TREADLE_BAD_ARGUMENT, "the inputs or the outputs are null.", NULL, 0, 0);
  int64_t given[INPUTS * TREADLE_MOST_AXES + 1], *next = given;
  char *data[INPUTS + 1];
  for (int number = 0; number < INPUTS; number++) {
    const treadle_tensor *input = &inputs[number];
    treadle_status status = check_input(input, &input_ports[number], error);
    if (status) return status;
    if (input_ports[number].is_variable) *next++ = *(const int64_t *)input->data;
    for (int axis = 0; axis < input->rank; axis++) *next++ = input->shape[axis];
    int64_t bytes = bytes_of(input);
    data[number] = input->data;
    if (overlaps(self->blocks, MOST_BLOCKS, input->data, bytes) || overlaps(self->state, STATES, input->data, bytes)) {
      if ((status = reserve(&self->copies[number], bytes, error))) return status;
      data[number] = copy_bytes(self->copies[number].start, input->data, bytes);
    }
  }
  zero_bytes(self->fault, sizeof self->fault);
  return run_plan(self, given, data, outputs, error);
}

treadle_status NAMED(run)(instance *self, const treadle_tensor *inputs, treadle_tensor *outputs, treadle_error *error) {
  return enter(self, error) ?: leave(self, run_checked(self, inputs, outputs, error));
}

treadle_status NAMED(state)(instance *self, int number, treadle_tensor *state, treadle_error *error) {
  if (!self || !state) return fail(error, TREADLE_BAD_ARGUMENT, "the instance or the tensor is null.", NULL, 0, 0);
  if (number < 0 || number >= STATES)
    return fail(error, TREADLE_BAD_ARGUMENT, "there is no state %1: the export has %2.", NULL, number, STATES);
  *state = state_ports[number].tensor;
  state->data = self->state[number].start;
  return TREADLE_OK;
}

treadle_status NAMED(reset)(instance *self, treadle_error *error) {
  treadle_status status = enter(self, error);
  if (status) return status;
  fill_state(self, 0);
  return leave(self, TREADLE_OK);
}

const char *NAMED(describe)(void) { return DESCRIPTION; }
