// Enough of Metal for a C++ compiler to build a kernel and run its threads one after another.
// The address spaces `device` and `constant` are defined on the command line.
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef unsigned int uint;
struct uint3 {
  uint x, y, z;
};

template <typename To, typename From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// As for Metal's bfloat, widening is implicit and narrowing must be asked for. The conversions are
// spelt out because no half type is common to g++ and clang on both x86 and ARM.
struct float16_t {
  uint16_t bits;
  explicit float16_t(float wide) {
    uint32_t all = same_bits<uint32_t>(wide), size = all & 0x7FFFFFFF;
    float magnitude = same_bits<float>(size);
    if (wide != wide) bits = 0x7E00;
    else if (magnitude >= 65520.0f) bits = 0x7C00;
    else if (magnitude < 0x1p-14f) bits = same_bits<uint32_t>(magnitude + 0.5f);  // Rounds to 2^-24.
    else bits = ((size + 0xFFF + (size >> 13 & 1)) >> 13) - (112 << 10);
    bits |= all >> 16 & 0x8000;
  }
  operator float() const volatile {
    uint32_t size = uint32_t(bits & 0x7FFF) << 13;
    float magnitude = size >> 23 == 31 ? same_bits<float>(size | 0x7F800000)
                                       : same_bits<float>(size) * 0x1p112f;
    return bits & 0x8000 ? -magnitude : magnitude;
  }
  template <typename Same>
  void operator=(Same&& other) volatile { bits = other.bits; }
};

struct bfloat16_t {
  uint16_t bits;
  explicit bfloat16_t(float wide) {
    uint32_t all = same_bits<uint32_t>(wide);
    bits = (all + 0x7FFF + (all >> 16 & 1)) >> 16;
  }
  operator float() const volatile { return same_bits<float>(uint32_t(bits) << 16); }
  template <typename Same>
  void operator=(Same&& other) volatile { bits = other.bits; }
};

namespace stand_in {

constexpr uint SIMD_WIDTH = 32, MOST_SUMS = 64, MOST_THREADS = 1024;

inline void require(bool holds, const char* fault) {
  if (!holds) {
    fprintf(stderr, "%s\n", fault);
    exit(1);
  }
}

struct Thread {
  uint3 thread_position_in_grid, threadgroup_position_in_grid;
  uint thread_index_in_simdgroup;
};

// A SIMD group runs twice: once to collect each lane's terms, then again to be given their sums.
struct SimdGroup {
  float terms[MOST_SUMS][SIMD_WIDTH];
  uint lane, sums;
  bool collecting;
};
static SimdGroup simd_group;

template <typename Kernel>
void run_simd_group(const Thread* threads, uint lanes, Kernel kernel) {
  uint sums = 0;
  for (uint pass = 0; pass < (sums ? 2 : 1); ++pass) {
    for (uint lane = 0; lane < lanes; ++lane) {
      simd_group.lane = lane, simd_group.sums = 0, simd_group.collecting = pass == 0;
      kernel(threads[lane]);
      sums = pass + lane == 0 ? simd_group.sums : sums;
      require(simd_group.sums == sums, "the lanes of a SIMD group diverge around simd_sum");
      require(sums == 0 || lanes == SIMD_WIDTH, "simd_sum in a partial SIMD group");
    }
  }
}

// Like dispatchThreads: `grid` counts threads, and the threadgroups at its edges are smaller.
template <typename Kernel>
void dispatch(uint3 grid, uint3 group, Kernel kernel) {
  require(group.x * group.y * group.z <= MOST_THREADS, "the threadgroup is too large");
  for (uint gz = 0; gz * group.z < grid.z; ++gz)
    for (uint gy = 0; gy * group.y < grid.y; ++gy)
      for (uint gx = 0; gx * group.x < grid.x; ++gx) {
        Thread threads[MOST_THREADS];
        uint count = 0;
        for (uint z = gz * group.z; z < (gz + 1) * group.z && z < grid.z; ++z)
          for (uint y = gy * group.y; y < (gy + 1) * group.y && y < grid.y; ++y)
            for (uint x = gx * group.x; x < (gx + 1) * group.x && x < grid.x; ++x, ++count)
              threads[count] = {{x, y, z}, {gx, gy, gz}, count % SIMD_WIDTH};
        for (uint first = 0; first < count; first += SIMD_WIDTH) {
          uint left = count - first;
          run_simd_group(threads + first, left < SIMD_WIDTH ? left : SIMD_WIDTH, kernel);
        }
      }
}

// A file's bytes, ending where a forbidden page starts, so that an overrun crashes.
struct Buffer {
  int file;
  size_t size;
  char* bytes;

  explicit Buffer(const char* path) : file(open(path, O_RDWR)), size(lseek(file, 0, SEEK_END)) {
    size_t page = getpagesize(), usable = (size + page - 1) / page * page, guard = 256 * page;
    char* start = (char*)mmap(0, usable + guard, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    mprotect(start, usable, PROT_READ | PROT_WRITE);
    bytes = start + usable - size;
    require(pread(file, bytes, size, 0) == ssize_t(size), "a buffer could not be read");
  }
  ~Buffer() { require(pwrite(file, bytes, size, 0) == ssize_t(size), "a buffer was not saved"); }
  template <typename T>
  operator T*() const { return (T*)bytes; }
};

}  // namespace stand_in

namespace metal {

template <typename T>
T min(T a, T b) { return a < b ? a : b; }

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline float simd_sum(float term) {
  stand_in::SimdGroup& group = stand_in::simd_group;
  stand_in::require(group.sums < stand_in::MOST_SUMS, "too many calls of simd_sum");
  float* terms = group.terms[group.sums++];
  if (group.collecting) return terms[group.lane] = term;
  stand_in::require(!memcmp(terms + group.lane, &term, 4), "one simd_sum depends on another");
  float sum = 0;
  for (uint lane = 0; lane < stand_in::SIMD_WIDTH; ++lane) sum += terms[lane];
  return sum;
}

}  // namespace metal

// Metal has no double, and its keywords are not free to use as names.
#pragma GCC poison double half thread threadgroup vertex fragment
