// With this before it, g++ compiles generated CUDA C. Whatever makes a thread wait is in threads.cpp.
#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads)

struct Dimensions { unsigned x; };
extern Dimensions threadIdx, blockIdx, gridDim;

extern "C" {
void* memcpy(void*, const void*, unsigned long);
#define MATHS1(name) float name##f(float); double name(double);
#define MATHS2(name) float name##f(float, float); double name(double, double);
MATHS1(fabs) MATHS1(floor) MATHS1(trunc) MATHS1(rint) MATHS1(sqrt) MATHS1(exp) MATHS1(sin) MATHS1(cos) MATHS1(atan)
MATHS1(erf) MATHS1(erfc) MATHS2(fmod) MATHS2(pow)
float fmaf(float, float, float);
double fma(double, double, double);
}

void __syncthreads();
float f32_from_f16(unsigned short);
unsigned short f16_from_f32(float);
unsigned short bf16_from_f32(float);
unsigned tf32_from_f32(float);
float greater(float, float);
void commit_copies();

namespace emulated {
enum Format { F16, BF16, TF32 };
void start_copy(void* to, const void* from, int bytes, bool is_read);
void wait_for_copies(int pending);
void multiply_bytes(bool is_a_signed, bool is_b_signed, const unsigned* a, const unsigned* b, int* sums);
void require_aligned(const void* place, unsigned long bytes);
void shuffle(void* value, int bytes, int mask);
void load_matrices(unsigned* result, int count, bool is_transposed, const void* row);
void multiply(Format, const unsigned* a, const unsigned* b, float* sums);

// Braces evaluate the arguments from left to right.
template <class... T> void call(void (*kernel)(T...), const long long* arguments) {
  struct InOrder { InOrder(void (*kernel)(T...), T... values) { kernel(values...); } };
  InOrder{kernel, (T)*arguments++...};
}
}

template <class P> P* aligned(const void* place) { emulated::require_aligned(place, sizeof(P)); return (P*)place; }
template <class T> T __shfl_xor_sync(unsigned, T value, int mask) {
  emulated::shuffle(&value, sizeof value, mask);
  return value;
}
template <class P, bool TRANSPOSED> P load_matrices(const void* row) {
  P result;
  emulated::load_matrices(result.at, sizeof result / 4, TRANSPOSED, row);
  return result;
}
template <int BYTES> void start_copy(void* to, const void* from, bool is_read) {
  emulated::start_copy(to, from, BYTES, is_read);
}
template <int PENDING> void wait_for_copies() { emulated::wait_for_copies(PENDING); }
#define MMA(name, format) template <class A, class B, class C> C name(A a, B b, C c) { \
  static_assert(sizeof a == 16 && sizeof b == 8 && sizeof c == 16); \
  emulated::multiply(emulated::format, a.at, b.at, c.at); \
  return c; \
}
MMA(mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32, F16)
MMA(mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32, BF16)
MMA(mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32, TF32)
#define INTEGER_MMA(kinds, is_a_signed, is_b_signed) \
template <class A, class B, class C> C mma_sync_aligned_m16n8k32_row_col_s32_##kinds##_s32(A a, B b, C c) { \
  static_assert(sizeof a == 16 && sizeof b == 8 && sizeof c == 16); \
  emulated::multiply_bytes(is_a_signed, is_b_signed, a.at, b.at, c.at); \
  return c; \
}
INTEGER_MMA(s8_s8, true, true) INTEGER_MMA(s8_u8, true, false)
INTEGER_MMA(u8_s8, false, true) INTEGER_MMA(u8_u8, false, false)
