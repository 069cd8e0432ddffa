// Decides whether a graph's WHILE node makes another iteration. One thread runs it before the node and after the body.
typedef long long i64;
// The driver supplies this when it loads the module.
extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned value);

extern "C" __global__ void treadle_kernel(i64* counter, const unsigned char* condition, const i64* faults, i64 records, i64 record_words, i64 handle, i64 is_entering, i64 start, i64 stop) {
  if (is_entering) {
    counter[1] = stop;
  } else {
    start = counter[0] + 1;
    stop = counter[1];
  }
  counter[0] = start;
  bool goes_on = start < stop && (!condition || *condition);
  for (i64 record = 0; record < records; record++) goes_on &= !faults[record * record_words];
  cudaGraphSetConditional(handle, goes_on);
}
