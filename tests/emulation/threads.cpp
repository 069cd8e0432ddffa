// Runs a grid on one CPU thread, with a fiber for each GPU thread. Each warp runs until it blocks before the next one
// starts, which is the order least kind to a missing barrier. The fragment layouts are those of the PTX manual.
#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.
#include <setjmp.h>
#include <ucontext.h>

#include "cuda_on_cpu.h"

constexpr int WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 256 << 10, SHARED_BYTES = 228 << 10;
constexpr int MOST_COPIES = 2048;
Dimensions threadIdx, blockIdx, gridDim;
alignas(16) unsigned char scratch[SHARED_BYTES + 1024];

namespace {
enum State { AT_EXCHANGE, AT_BARRIER, DONE };
struct Copy { void* to; const void* from; int bytes, group; };
struct Fiber {
  jmp_buf resume;
  State state;
  bool has_started;
  int exchanges, groups, started, arrived;
  Copy copies[MOST_COPIES];  // Those from `arrived` up to `started` are under way.
} fibers[MOST_THREADS];
alignas(16) char stacks[MOST_THREADS][STACK_BYTES];
jmp_buf scheduler;
void (*kernel)(const long long*);
const long long* arguments;
const char* fault;

void wait(State state) {
  fibers[threadIdx.x].state = state;
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

void fail(const char* why) {
  fault = why;
  _longjmp(scheduler, 1);
}

void live() {
  for (Fiber& fiber = fibers[threadIdx.x];; wait(DONE)) {
    fiber.groups = fiber.started = fiber.arrived = 0;
    kernel(arguments);
    if (fiber.arrived < fiber.started) fail("a thread ended with copies under way");
  }
}

void resume(int thread) {
  Fiber& fiber = fibers[threadIdx.x = thread];
  if (_setjmp(scheduler)) return;
  if (fiber.has_started) _longjmp(fiber.resume, 1);
  fiber.has_started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, STACK_BYTES};
  makecontext(&context, live, 0);
  setcontext(&context);
}

void run_warp(int first, int count) {
  for (int exchanging = WARP; exchanging && !fault;) {
    exchanging = 0;
    for (int thread = first; thread < first + count && !fault; thread++) {
      resume(thread);
      exchanging += fibers[thread].state == AT_EXCHANGE;
    }
    if (exchanging % WARP && !fault) fault = "only part of a warp came to a warp-wide instruction";
  }
}

void run_block(int threads) {
  for (int waiting = threads; waiting && !fault;) {
    for (int first = 0; first < threads; first += WARP) run_warp(first, threads - first < WARP ? threads - first : WARP);
    waiting = 0;
    for (int thread = 0; thread < threads; thread++) waiting += fibers[thread].state == AT_BARRIER;
    if (waiting % threads && !fault) fault = "only part of a block came to a barrier";
  }
}

// What each lane of the warp offers. There are two sets, since a lane may be one exchange ahead of the others.
template <class T> const T* exchange(T own) {
  static T offers[2][WARP];
  T* set = offers[fibers[threadIdx.x].exchanges++ % 2];
  set[threadIdx.x % WARP] = own;
  wait(AT_EXCHANGE);
  return set;
}

template <class To, class From> To bits(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
}

void __syncthreads() { wait(AT_BARRIER); }

float f32_from_f16(unsigned short x) {
  int exponent = x >> 10 & 31, fraction = x & 1023;
  float size = exponent == 31 ? (fraction ? __builtin_nanf("") : __builtin_inff())
             : exponent ? __builtin_ldexpf(1024 + fraction, exponent - 25) : __builtin_ldexpf(fraction, -24);
  return x >> 15 ? -size : size;
}

unsigned short f16_from_f32(float x) {
  unsigned sign = bits<unsigned>(x) >> 31 << 15;
  if (x != x) return 0x7FFF;
  if (fabsf(x) >= 65520) return sign | 0x7C00;
  int exponent = fabsf(x) < 0x1p-14f ? -14 : __builtin_ilogbf(x);
  return sign | ((exponent + 14 << 10) + (int)rintf(__builtin_ldexpf(fabsf(x), 10 - exponent)));
}

unsigned short bf16_from_f32(float x) {
  unsigned kept = bits<unsigned>(x) >> 16, lost = bits<unsigned>(x) & 0xFFFF;
  return x != x ? 0x7FFF : kept + (lost > 0x8000 || (lost == 0x8000 && kept % 2));
}

unsigned tf32_from_f32(float x) { return x != x ? 0x7FFFE000 : (bits<unsigned>(x) + 0x1000) & ~0x1FFFu; }

void emulated::require_aligned(const void* place, unsigned long bytes) {
  if ((unsigned long)place % bytes) fail("a misaligned access");
}

float greater(float x, float y) { return x != x || y != y ? bits<float>(0x7FFFFFFF) : x > y || (x == y && __builtin_signbit(y)) ? x : y; }

// A copy spoils its destination at once, and arrives as late as it may.
void emulated::start_copy(void* to, const void* from, int bytes, bool is_read) {
  Fiber& fiber = fibers[threadIdx.x];
  if (bytes != 4 && bytes != 8 && bytes != 16) fail("an asynchronous copy of a size that has no instruction");
  if (fiber.started - fiber.arrived == MOST_COPIES) fail("more copies are under way than the emulation holds");
  require_aligned(to, bytes);
  require_aligned(from, bytes);
  __builtin_memset(to, 0xFF, bytes);
  fiber.copies[fiber.started++ % MOST_COPIES] = {to, is_read ? from : nullptr, bytes, fiber.groups};
}

void commit_copies() { fibers[threadIdx.x].groups++; }

void emulated::wait_for_copies(int pending) {
  for (Fiber& fiber = fibers[threadIdx.x]; fiber.arrived < fiber.started; fiber.arrived++) {
    Copy& copy = fiber.copies[fiber.arrived % MOST_COPIES];
    if (copy.group >= fiber.groups - pending) return;
    if (copy.from) memcpy(copy.to, copy.from, copy.bytes);
    else __builtin_memset(copy.to, 0, copy.bytes);
  }
}

void emulated::shuffle(void* value, int bytes, int mask) {
  if (mask >= WARP) fail("a shuffle leaves its warp");
  unsigned long long own = 0;
  memcpy(&own, value, bytes);
  memcpy(value, exchange(own) + (threadIdx.x % WARP ^ mask), bytes);
}

void emulated::load_matrices(unsigned* result, int count, bool is_transposed, const void* row) {
  require_aligned(row, 16);
  struct Row { unsigned short at[8]; };
  const Row* rows = exchange(*(const Row*)row);
  int group = threadIdx.x % WARP / 4, pair = threadIdx.x % 4 * 2;
  for (int matrix = 0; matrix < count; matrix++, rows += 8)
    result[matrix] = is_transposed ? rows[pair].at[group] | (unsigned)rows[pair + 1].at[group] << 16
                                   : rows[group].at[pair] | (unsigned)rows[group].at[pair + 1] << 16;
}

void emulated::multiply(Format format, const unsigned* a, const unsigned* b, float* sums) {
  auto element = [format](const unsigned* words, int i) {
    if (format == TF32) return bits<float>(words[i] & ~0x1FFFu);
    unsigned half = words[i / 2] >> i % 2 * 16 & 0xFFFF;
    return format == F16 ? f32_from_f16(half) : bits<float>(half << 16);
  };
  static struct { float a[16][16], b[16][8]; } sets[2];
  auto& set = sets[fibers[threadIdx.x].exchanges++ % 2];
  int group = threadIdx.x % WARP / 4, member = threadIdx.x % 4;
  if (format == TF32) {
    for (int i = 0; i < 4; i++) set.a[group + (i == 1 || i == 3) * 8][member + (i >= 2) * 4] = element(a, i);
    for (int i = 0; i < 2; i++) set.b[member + i * 4][group] = element(b, i);
  } else {
    for (int i = 0; i < 8; i++)
      set.a[i < 2 || (4 <= i && i < 6) ? group : group + 8][member * 2 + (i & 1) + (i >= 4) * 8] = element(a, i);
    for (int i = 0; i < 4; i++) set.b[member * 2 + (i & 1) + (i >= 2) * 8][group] = element(b, i);
  }
  wait(AT_EXCHANGE);
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < (format == TF32 ? 8 : 16); k++)
      sums[i] += set.a[group + (i >= 2) * 8][k] * set.b[k][member * 2 + (i & 1)];
}

void emulated::multiply_bytes(bool is_a_signed, bool is_b_signed, const unsigned* a, const unsigned* b, int* sums) {
  auto element = [](bool is_signed, const unsigned* words, int i) {
    unsigned char byte = words[i / 4] >> i % 4 * 8;
    return is_signed ? (int)(signed char)byte : (int)byte;
  };
  static struct { int a[16][32], b[32][8]; } sets[2];
  auto& set = sets[fibers[threadIdx.x].exchanges++ % 2];
  int group = threadIdx.x % WARP / 4, member = threadIdx.x % 4;
  for (int i = 0; i < 16; i++)
    set.a[i < 4 || (8 <= i && i < 12) ? group : group + 8][member * 4 + (i & 3) + (i >= 8) * 16] = element(is_a_signed, a, i);
  for (int i = 0; i < 8; i++) set.b[member * 4 + (i & 3) + (i >= 4) * 16][group] = element(is_b_signed, b, i);
  wait(AT_EXCHANGE);
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 32; k++)
      sums[i] = (unsigned)sums[i] + set.a[group + (i >= 2) * 8][k] * set.b[k][member * 2 + (i & 1)];
}

// g++ calls these where a kernel does what C leaves undefined.
#define UNDEFINED(name) extern "C" void __ubsan_handle_##name() { fail("undefined behaviour: " #name); }
UNDEFINED(add_overflow) UNDEFINED(sub_overflow) UNDEFINED(mul_overflow) UNDEFINED(negate_overflow)
UNDEFINED(divrem_overflow) UNDEFINED(shift_out_of_bounds) UNDEFINED(float_cast_overflow) UNDEFINED(out_of_bounds)

// Gives the first fault, or null.
extern "C" const char* launch(void (*entry)(const long long*), int blocks, int threads, int shared, long long* values) {
  if (threads < 1 || threads > MOST_THREADS || shared > SHARED_BYTES) return "a block is too large";
  kernel = entry, arguments = values, fault = nullptr, gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x && !fault; blockIdx.x++) {
    __builtin_memset(scratch, 0xFF, shared + 1024);  // NaN in every float format.
    for (int thread = 0; thread < threads; thread++) fibers[thread].exchanges = 0;
    run_block(threads);
    for (int past = shared; past < shared + 1024; past++)
      if (scratch[past] != 0xFF) fault = "a write past the end of shared memory";
  }
  if (fault)
    for (Fiber& fiber : fibers) fiber.has_started = false;
  return fault;
}
