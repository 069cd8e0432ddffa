// What an export asks of its system: memory, a mapped file, and facts about the process and the processor.
// It declares what it calls, so that it compiles for any system without that system's headers.

#include <stddef.h>
#include <stdint.h>

enum { LONGEST_PATH = 4096 };

#if defined(__wasm__)

// WebAssembly's memory never shrinks, so nothing is given back. Blocks grow by half at least, which bounds the waste.
__attribute__((export_name("allocate"))) void *zeroed_memory(size_t bytes) {
  size_t page = __builtin_wasm_memory_grow(0, bytes / 65536 + 1);
  return page == SIZE_MAX ? NULL : (void *)(page * 65536);
}
static void release_memory(void *block) {}

// The JavaScript module has read the file. It passes its size, with its bytes 64 bytes after that.
static char *map_file(const char *path, int64_t *bytes) {
  *bytes = *(const int64_t *)path;
  return (char *)path + 64;
}
static void unmap_file(char *start, int64_t bytes) {}
static void find_library(char *path) { path[0] = 0; }
static int64_t process_number(void) { return 0; }
static int64_t core_count(void) { return 1; }

#else

void *calloc(size_t, size_t);
void free(void *);
static void *zeroed_memory(size_t bytes) { return calloc(bytes, 1); }
static void release_memory(void *block) { free(block); }

#endif
#if defined(_WIN32)

int _fltused;  // Code with floats refers to it.
enum { UTF8 = 65001, SHARE_READ_AND_DELETE = 5, OPEN_EXISTING = 3, PAGE_READONLY = 2, MAP_READ = 4, BY_ADDRESS = 6 };
int MultiByteToWideChar(uint32_t, uint32_t, const char *, int, uint16_t *, int);
int WideCharToMultiByte(uint32_t, uint32_t, const uint16_t *, int, char *, int, const char *, int *);
void *CreateFileW(const uint16_t *, uint32_t, uint32_t, void *, uint32_t, uint32_t, void *);
int GetFileSizeEx(void *, int64_t *);
void *CreateFileMappingW(void *, void *, uint32_t, uint32_t, uint32_t, const uint16_t *);
void *MapViewOfFile(void *, uint32_t, uint32_t, uint32_t, size_t);
int UnmapViewOfFile(const void *);
int CloseHandle(void *);
int GetModuleHandleExW(uint32_t, const void *, void **);
uint32_t GetModuleFileNameW(void *, uint16_t *, uint32_t);
uint32_t GetActiveProcessorCount(uint16_t);

static char *map_file(const char *path, int64_t *bytes) {
  const uint32_t generic_read = 0x80000000;
  uint16_t wide[LONGEST_PATH];
  if (!MultiByteToWideChar(UTF8, 0, path, -1, wide, LONGEST_PATH)) return NULL;
  void *file = CreateFileW(wide, generic_read, SHARE_READ_AND_DELETE, NULL, OPEN_EXISTING, 0, NULL);
  if (file == (void *)-1) return NULL;
  void *mapping = GetFileSizeEx(file, bytes) ? CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL) : NULL;
  CloseHandle(file);
  if (!mapping) return NULL;
  char *start = MapViewOfFile(mapping, MAP_READ, 0, 0, 0);
  CloseHandle(mapping);
  return start;
}
static void unmap_file(char *start, int64_t bytes) { UnmapViewOfFile(start); }

static void find_library(char *path) {
  uint16_t wide[LONGEST_PATH];
  void *module;
  int is_found = GetModuleHandleExW(BY_ADDRESS, &_fltused, &module) && GetModuleFileNameW(module, wide, LONGEST_PATH);
  if (!is_found || !WideCharToMultiByte(UTF8, 0, wide, -1, path, LONGEST_PATH, NULL, NULL)) path[0] = 0;
}
static int is_separator(char letter) { return letter == '/' || letter == '\\'; }
static int64_t process_number(void) { return 0; }
static int64_t core_count(void) { return GetActiveProcessorCount(0xFFFF); }

#else

static int is_separator(char letter) { return letter == '/'; }

#endif
#if defined(__linux__) || defined(__APPLE__)

enum { SEEK_END = 2, PROT_READ = 1, MAP_PRIVATE = 2 };
#if defined(__APPLE__)
enum { O_NONBLOCK = 4, O_CLOEXEC = 0x1000000, PROCESSORS_ONLINE = 58 };
#else
enum { O_NONBLOCK = 0x800, O_CLOEXEC = 0x80000, PROCESSORS_ONLINE = 84 };
#endif
typedef struct { const char *file; void *base; const char *symbol; void *address; } Dl_info;
int open(const char *, int, ...), close(int), munmap(void *, size_t), getpid(void), dladdr(const void *, Dl_info *);
long lseek(int, long, int), sysconf(int);
void *mmap(void *, size_t, int, int, int, long);

static char *map_file(const char *path, int64_t *bytes) {
  int file = open(path, O_NONBLOCK | O_CLOEXEC);  // Opening a pipe would otherwise wait for its writer.
  if (file < 0) return NULL;
  *bytes = lseek(file, 0, SEEK_END);
  char *start = mmap(NULL, *bytes, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  return start == (char *)-1 ? NULL : start;
}
static void unmap_file(char *start, int64_t bytes) { munmap(start, bytes); }

static void find_library(char *path) {
  Dl_info found;
  const char *name = dladdr((const void *)find_library, &found) && found.file ? found.file : "";
  int length = 0;
  for (; name[length] && length < LONGEST_PATH - 1; length++) path[length] = name[length];
  path[length] = 0;
}
static int64_t process_number(void) { return getpid(); }
static int64_t core_count(void) { return sysconf(PROCESSORS_ONLINE); }

#endif

// One bit that says whether the processor has some instructions.
typedef struct {
  const char *name;
  uint32_t leaf, subleaf, word, bit;  // Of CPUID, with EAX to EDX as words 0 to 3. On ARM, only the bit of AT_HWCAP.
  uint32_t registers;                 // The bits of XCR0 for the registers that the system must save.
} feature;

#if defined(__x86_64__)

static uint32_t cpuid(uint32_t leaf, uint32_t subleaf, uint32_t word) {
  uint32_t words[4];
  __asm__("cpuid" : "=a"(words[0]), "=b"(words[1]), "=c"(words[2]), "=d"(words[3]) : "a"(leaf), "c"(subleaf));
  return words[word];
}

static int has_feature(const feature *wanted) {
  enum { OSXSAVE = 27, TILE_DATA = 18 };
  uint32_t saved = 0, unused;
  if (cpuid(1, 0, 2) >> OSXSAVE & 1) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  if ((saved & wanted->registers) != wanted->registers) return 0;
  if (cpuid(wanted->leaf & 0x80000000, 0, 0) < wanted->leaf) return 0;
  if (!(cpuid(wanted->leaf, wanted->subleaf, wanted->word) >> wanted->bit & 1)) return 0;
#if defined(__linux__)
  enum { ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023 };
  long syscall(long, ...);
  if (wanted->registers >> TILE_DATA & 1) return !syscall(ARCH_PRCTL, (long)REQUEST_PERMISSION, (long)TILE_DATA);
#endif
  return 1;
}

#elif defined(__linux__)

unsigned long getauxval(unsigned long);
static int has_feature(const feature *wanted) {
  enum { AT_HWCAP = 16 };
  return getauxval(AT_HWCAP) >> wanted->bit & 1;
}

#else

// Every Apple core has all that a target uses, and a WebAssembly engine refuses a module that it cannot run.
static int has_feature(const feature *wanted) { return 1; }

#endif
