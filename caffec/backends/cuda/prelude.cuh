// n / d for n < 2^31, given the magic number and shift of d.
__device__ inline int divide(unsigned n, unsigned magic, int shift) { return (__umulhi(n, magic) + n) >> shift; }

struct Grid { unsigned x, y; };

template <class To, class From> __device__ inline To bit_cast(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}

// The 16-bit floats are only stored. They read as floats, and a float that is assigned is rounded to the nearest even.
struct BFloat16 {
  unsigned short bits;
  __device__ operator float() const { return bit_cast<float>((unsigned)bits << 16); }
  __device__ void operator=(float x) {
    const unsigned wide = bit_cast<unsigned>(x);
    bits = (wide & 0x7FFFFFFF) > 0x7F800000 ? wide >> 16 | 0x40 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
};
struct Float16 {
  unsigned short bits;
  __device__ operator float() const {
    const unsigned small = bits & 0x7FFF;
    const unsigned large = (small << 13) + (small >= 0x7C00 ? 0x70000000 : 0x38000000);
    const unsigned positive = small < 0x400 ? bit_cast<unsigned>(small / 16777216.0f) : large;
    return bit_cast<float>(positive | (bits & 0x8000u) << 16);
  }
  __device__ void operator=(float x) {
    const int magnitude = bit_cast<unsigned>(x) & 0x7FFFFFFF, sign = bit_cast<unsigned>(x) >> 16 & 0x8000;
    // Beside 0.5, a float's last bit is worth as much as a subnormal half's.
    const int subnormal = bit_cast<int>(bit_cast<float>(magnitude) + 0.5f) - 0x3F000000;
    const int normal = min((magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13, 0x7C00);
    bits = (magnitude > 0x7F800000 ? 0x7E00 : magnitude < 0x38800000 ? subnormal : normal) | sign;
  }
};

// A fold has a State, and `take`s terms into it. `share` is one over the number of terms so far, this one included.
template <class T> struct Sum {
  typedef T State;
  static __device__ T start() { return 0; }
  static __device__ T fold(T a, T b) { return a + b; }
  static __device__ T take(T a, T x, T share) { return a + x; }
};
template <class T> struct Max {
  typedef T State;
  static __device__ T start() { return bit_cast<float>(0xFF800000u); }
  static __device__ T fold(T a, T b) { return a < b || b != b ? b : a; }
  static __device__ T take(T a, T x, T share) { return fold(a, x); }
};
// Welford's update and Chan's merge. Unlike a sum of squares, they lose nothing to a large mean.
template <class T> struct Moments {
  struct State { T count, mean, squares; };
  static __device__ State start() { return {0, 0, 0}; }
  static __device__ State fold(State a, State b) {
    if (a.count == 0 || b.count == 0) return a.count == 0 ? b : a;
    const T count = a.count + b.count, distance = b.mean - a.mean, step = distance * (b.count / count);
    return {count, a.mean + step, a.squares + b.squares + distance * step * a.count};
  }
  static __device__ State take(State a, T x, T share) {
    const T distance = x - a.mean, mean = a.mean + distance * share;
    return {a.count + 1, mean, a.squares + distance * (x - mean)};
  }
};

// Gives member 0 of each team the fold of its members' totals. Every thread of the block must call it.
template <class Fold, class T> __device__ inline T fold_team(T* totals, T total, int member, int members, int shift) {
  for (int half = members / 2; half > 0; half /= 2) {
    // Those who write here are not those whose totals the last round may still be reading.
    if (member >= half && member < 2 * half) totals[threadIdx.x] = total;
    __syncthreads();
    if (member < half) total = Fold::fold(total, totals[threadIdx.x + (half << shift)]);
  }
  __syncthreads();
  return total;
}

// An element and its index. The fold keeps the larger, which a NaN is, or of equals the higher index.
template <class T> struct Ranked { T value; int index; };
struct Larger {
  template <class T> static __device__ Ranked<T> fold(Ranked<T> a, Ranked<T> b) {
    const bool equal = a.value == b.value || (a.value != a.value && b.value != b.value);
    return (equal ? b.index > a.index : b.value > a.value || b.value != b.value) ? b : a;
  }
};

// Neighbouring elements, which one instruction moves if they are 16 bytes or fewer.
template <class S, int N> struct alignas(sizeof(S) * N < 16 ? sizeof(S) * N : 16) Vector { S lanes[N]; };

template <class T, class S, int N> __device__ inline void load(T (&to)[N], const S* from) {
  const Vector<S, N> stored = *(const Vector<S, N>*)__builtin_assume_aligned(from, alignof(Vector<S, N>));
#pragma unroll
  for (int lane = 0; lane < N; ++lane) to[lane] = stored.lanes[lane];
}
template <class T, class S, int N> __device__ inline void store(S* to, const T (&from)[N]) {
  Vector<S, N> stored;
#pragma unroll
  for (int lane = 0; lane < N; ++lane) stored.lanes[lane] = from[lane];
  *(Vector<S, N>*)__builtin_assume_aligned(to, alignof(Vector<S, N>)) = stored;
}
