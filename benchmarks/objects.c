/* Runs net.o for objects.py: `program THREADS SECONDS`. It reads input.bin, and writes the first result to output.bin.
   Then, for each line on its standard input, it runs for SECONDS and prints the median time. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "net.h"

#define MAX_RUNS 100000

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    static float input[NET_INPUT_0_SIZE], output[NET_OUTPUT_0_CAPACITY];
    static double times[MAX_RUNS];
    const float *inputs[] = {input};
    float *outputs[] = {output};
    FILE *from = fopen("input.bin", "rb"), *to = fopen("output.bin", "wb");
    net *instance = argc == 3 ? net_create(atoi(argv[1])) : NULL;
    if (!from || !to || !instance || !fread(input, sizeof input, 1, from) || net_run(instance, inputs, outputs))
        return 1;
    fwrite(output, sizeof(float), net_output_count(instance, 0), to);
    fclose(to);
    puts("ready");
    for (fflush(stdout); getchar() == '\n'; fflush(stdout)) {
        int runs = 0;
        for (double end = now() + atof(argv[2]), start; runs < MAX_RUNS && (start = now()) < end; runs++) {
            net_run(instance, inputs, outputs);
            times[runs] = now() - start;
        }
        qsort(times, runs, sizeof *times, compare);
        printf("%g\n", times[runs / 2]);
    }
    net_destroy(instance);
    return 0;
}
