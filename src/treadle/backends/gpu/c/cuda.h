typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
typedef float f32; typedef double f64;
#define HELPER __device__ __forceinline__
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };
extern __shared__ Pack<u32, 4> scratch[];

#ifdef __CUDACC__  // Another compiler must bring its own meaning for these.
HELPER f32 f32_from_f16(u16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
HELPER u16 f16_from_f32(f32 x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
HELPER u16 bf16_from_f32(f32 x) {
#if __CUDA_ARCH__ >= 800
  u16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
#else
  u32 bits = __float_as_uint(x); return x != x ? 0x7FFF : (bits + (bits >> 16 & 1) + 0x7FFF) >> 16;
#endif
}
HELPER u32 tf32_from_f32(f32 x) { u32 y; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y) : "f"(x)); return y; }
template <class P, bool TRANSPOSED> HELPER P load_matrices(const void* row) {
  P p;
  u32 place = __cvta_generic_to_shared(row);
#define TWO(how) asm volatile("ldmatrix.sync.aligned.m8n8.x2" how ".shared.b16 {%0, %1}, [%2];" \
  : "=r"(p.at[0]), "=r"(p.at[1]) : "r"(place) : "memory")
#define FOUR(how) asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
  : "=r"(p.at[0]), "=r"(p.at[1]), "=r"(p.at[2]), "=r"(p.at[3]) : "r"(place) : "memory")
  if constexpr (sizeof p == 8) { if (TRANSPOSED) TWO(".trans"); else TWO(""); }
  else { if (TRANSPOSED) FOUR(".trans"); else FOUR(""); }
  return p;
}
template <class P> HELPER P* aligned(const void* place) { return (P*)place; }
template <int BYTES> HELPER void start_copy(void* to, const void* from, bool is_read) {  // Or else it writes zeros.
#define COPY(cache) asm volatile("cp.async." cache ".shared.global [%0], [%1], %2, %3;" \
  :: "r"((u32)__cvta_generic_to_shared(to)), "l"(from), "n"(BYTES), "r"(is_read ? BYTES : 0) : "memory")
  if constexpr (BYTES == 16) COPY("cg"); else COPY("ca");  // Only the widest copy can go past the first cache.
}
HELPER void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> HELPER void wait_for_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }
HELPER f32 greater(f32 x, f32 y) { f32 z; asm("max.NaN.f32 %0, %1, %2;" : "=f"(z) : "f"(x), "f"(y)); return z; }
#endif

template <class To, class From> HELPER To same_bits(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
template <bool ALIGNED, class P, class T> HELPER P load(const T* place) {
  if (ALIGNED) return *aligned<P>(place);
  Pack<T, sizeof(P) / sizeof(T)> parts;
  for (int i = 0; i < sizeof(P) / sizeof(T); i++) parts.at[i] = place[i];
  return same_bits<P>(parts);
}
template <bool ALIGNED, class P, class T> HELPER void store(T* place, P pack) {
  if (ALIGNED) { *aligned<P>(place) = pack; return; }
  auto parts = same_bits<Pack<T, sizeof(P) / sizeof(T)>>(pack);
  for (int i = 0; i < sizeof(P) / sizeof(T); i++) place[i] = parts.at[i];
}
template <bool ALIGNED, int COUNT, class T> HELPER void copy_async(T* to, const T* from, bool is_read) {
  if (ALIGNED) return start_copy<COUNT * sizeof(T)>(to, from, is_read);
#pragma unroll 1  // Otherwise this rare path would set how many registers the kernel takes.
  for (int i = 0; i < COUNT; i++) to[i] = is_read ? from[i] : 0;
}
