/* Hides AVX-512 and VNNI from every program in a benchmark, so that a newer CPU can time their AVX2 kernels.
 *
 *     cc -O2 -shared -fPIC benchmarks/without_avx512.c -o without_avx512.so
 *     LD_PRELOAD=$PWD/without_avx512.so python -m benchmarks.cpu ...
 *
 * Linux makes CPUID fault, on CPUs with the flag cpuid_fault, and the handler answers in its place.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

/* The bits of leaf 7 that stand for those extensions, by subleaf and register. */
static const unsigned HIDDEN[2][4] = {{0, 0xdc230000, 0x5842, 0x80010c}, {0x30, 0, 0, ~0u}};
static const int REGISTERS[4] = {REG_RAX, REG_RBX, REG_RCX, REG_RDX};
static const char CPUID[2] = {0x0f, (char)0xa2};

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer(int number, siginfo_t *info, void *context) {
    (void)info;
    greg_t *state = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (memcmp((void *)state[REG_RIP], CPUID, sizeof CPUID)) {
        /* A real fault, which now comes again. */
        signal(number, SIG_DFL);
        return;
    }
    unsigned leaf = state[REG_RAX], subleaf = state[REG_RCX], found[4];
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, found[0], found[1], found[2], found[3]);
    allow_cpuid(0);
    for (int i = 0; i < 4; i++)
        state[REGISTERS[i]] = found[i] & ~(leaf == 7 && subleaf < 2 ? HIDDEN[subleaf][i] : 0);
    state[REG_RIP] += sizeof CPUID;
}

__attribute__((constructor)) static void start(void) {
    struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
    if (sigaction(SIGSEGV, &action, NULL) || allow_cpuid(0)) {
        perror("cannot hide AVX-512");
        _exit(1);
    }
}
