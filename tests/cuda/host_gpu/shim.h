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

// A GPU faults on a vector that is not aligned, so each load and store of one is checked.
static inline void touch(const void* vector) { misaligned |= (unsigned long long)vector % 16 != 0; }

struct float4 {
  float x, y, z, w;
  float4(float x, float y, float z, float w) : x(x), y(y), z(z), w(w) {}
  float4(const float4& v) : x(v.x), y(v.y), z(v.z), w(v.w) { touch(&v); }
  void operator=(const float4& v) { touch(this), x = v.x, y = v.y, z = v.z, w = v.w; }
};
struct double2 {
  double x, y;
  double2(double x, double y) : x(x), y(y) {}
  double2(const double2& v) : x(v.x), y(v.y) { touch(&v); }
  void operator=(const double2& v) { touch(this), x = v.x, y = v.y; }
};
#define make_float4 float4
#define make_double2 double2
