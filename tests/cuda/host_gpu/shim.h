// What NVRTC has built in, so that g++ can build the same kernel text. Like NVRTC, it includes no header.
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

struct Index { unsigned x, y; };

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern int misaligned;
void __syncthreads();

float fabsf(float), expf(float), logf(float), sqrtf(float), tanhf(float), floorf(float), truncf(float);
double fabs(double), exp(double), log(double), sqrt(double), tanh(double), floor(double), trunc(double);
float powf(float, float);
double pow(double, double);
}

static inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a > b ? a : b; }

static inline long long clock64() {
  static long long cycles;
  return cycles += 1 << 24;
}

// A GPU faults on a vector that is not aligned, so each load and store of one is checked.
static inline void* check_alignment(const void* vector, unsigned alignment) {
  misaligned |= (unsigned long long)vector % alignment != 0;
  return (void*)vector;
}
#define __builtin_assume_aligned check_alignment
